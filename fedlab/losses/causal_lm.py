import math
from collections.abc import Mapping
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from fedlab.core import InputError, Schema, Task
from fedlab.data.rows import IGNORED
from fedlab.data.schema import CAUSAL_LM


class CausalLM(Task):
    """The cross-entropy of each next token, with the perplexity over all tokens."""

    def fitted(self, schema: Schema) -> Self:
        if schema.task != CAUSAL_LM:
            raise InputError(f"task.name: this is {schema.task} data. Set data.task=causal-lm.")
        return self

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _by_token(outputs, targets).sum(1) / (targets != IGNORED).sum(1).clamp(min=1)

    def batch_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """All tokens count alike, as in Transformers."""
        return _by_token(outputs, targets).sum() / (targets != IGNORED).sum().clamp(min=1)

    def statistics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        total = _by_token(outputs, targets).double().sum()
        return {"surprise": total, "tokens": (targets != IGNORED).sum()}

    def pooled(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        if not totals["tokens"]:
            return {"perplexity": math.nan}
        return {"perplexity": float((totals["surprise"] / totals["tokens"]).exp())}


def _by_token(outputs: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets)
