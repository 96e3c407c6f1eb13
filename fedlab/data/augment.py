"""Random crops and flips. A row's draw comes from its stream id alone."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedlab.base.randomness import uniform


def crop_and_flip(images: Tensor, streams: np.ndarray, *, crop: int, flip: bool) -> Tensor:
    """Shift each image by up to `crop` pixels each way, filling with 0, and mirror half of them."""
    count, _, height, width = images.shape
    draws = torch.from_numpy(uniform(streams[:, None], np.arange(3))).to(images.device)
    if crop:
        top, left = (draws[:, :2] * (2 * crop + 1)).long().T
        windows = F.pad(images, (crop,) * 4).unfold(2, height, 1).unfold(3, width, 1)
        images = windows[torch.arange(count, device=images.device), :, top, left]
    if flip:
        images = torch.where(draws[:, 2, None, None, None] < 0.5, images.flip(3), images)
    return images
