"""The trainable half: a TimeSformer, and the abstractor that shortens its output."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    """Over the last axis but one, after a LayerNorm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)

    def forward(self, x: Tensor, other: Tensor | None = None, causal: bool = False) -> Tensor:
        x = self.norm(x)
        parts = self.query(x), *self.key_value(x if other is None else other).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(-2, -3) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return self.out(mixed.transpose(-2, -3).flatten(-2))


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    )


class TimeSformer(nn.Module):
    """From T frames of N patches to T·N tokens. A layer attends over time, then over space."""

    def __init__(
        self, frames: int, size: int, patch: int, width: int, heads: int, layers: int
    ) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.space = nn.Parameter(torch.randn((size // patch) ** 2, width) * 0.5)
        self.time = nn.Parameter(torch.randn(frames, 1, width) * 0.5)
        self.temporal = nn.ModuleList(Attention(width, heads) for _ in range(layers))
        self.spatial = nn.ModuleList(Attention(width, heads) for _ in range(layers))
        self.mlps = nn.ModuleList(feed_forward(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, frames: Tensor) -> Tensor:
        clips, count = frames.shape[:2]
        pixels = frames / 64
        pixels = pixels - pixels.mean((1, 2, 3, 4), keepdim=True)
        x = self.patches(pixels.flatten(0, 1)).flatten(2).mT + self.space
        # Other frame counts take the times at the same fractions of the clip.
        times = self.time[torch.arange(count) * len(self.time) // count]
        x = x.unflatten(0, (clips, count)) + times
        for temporal, spatial, mlp in zip(self.temporal, self.spatial, self.mlps, strict=True):
            by_patch = x.transpose(1, 2).flatten(0, 1)
            x = x + temporal(by_patch).unflatten(0, (clips, -1)).transpose(1, 2)
            x = x + spatial(x.flatten(0, 1)).view_as(x)
            x = x + mlp(x)
        return self.norm(x).flatten(1, 2)


class Abstractor(nn.Module):
    """Q' = CrossAttention(Q, V, V), then Q' ← Q' + FFN(Q'), in the width of the decoder."""

    def __init__(self, queries: int, width: int, heads: int, decoder_width: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, width))
        self.attention, self.mlp = Attention(width, heads), feed_forward(width)
        self.projection = nn.Linear(width, decoder_width)

    def forward(self, tokens: Tensor) -> Tensor:
        found = self.attention(self.queries.expand(len(tokens), -1, -1), tokens)
        return self.projection(found + self.mlp(found))
