import numpy as np
import torch

from fedlab.core import Examples, ExampleSource


class Owned(ExampleSource):
    def examples(self, node, seed):
        inputs = torch.arange(120.0).reshape(60, 2).sin()
        targets = (inputs[:, 0] > 0).long()
        return Examples(inputs, targets, ["low", "high"], (2,), owners=np.arange(60) % 5)
