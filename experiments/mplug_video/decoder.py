"""A frozen language model that continues from a prefix of vectors, and a tiny one for shapes."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedlab.core import seeded_torch

from .encoder import Attention, feed_forward
from .shapes import SCENES, category_of, title_of

CAPTION, CATEGORY = "Caption:", "Category:"
MAX_TOKENS = 128
"""Of a text. The rest is cut off."""


class Decoder(nn.Module):
    end: int
    embedding: Any

    def encode(self, text: str) -> list[int]:
        raise NotImplementedError

    def decode(self, tokens: list[int]) -> str:
        raise NotImplementedError

    def features(self, embedded: Tensor) -> Tensor:
        """Causal, so that padding at the end changes nothing before it."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def train(self, mode: bool = True) -> "Decoder":
        return super().train(False)  # frozen, so without dropout

    def surprise(self, prefix: Tensor, prompt: str, texts: list[str]) -> Tensor:
        """−Σ log p(wₗ | w₍<ₗ₎, video) of each text after its prefix, with the end token."""
        sums = []
        for tokens, features in self._read(prefix, prompt, texts):
            logits = self.logits(features[:, :-1])
            losses = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
            sums.append(losses.view_as(tokens).sum(1))
        return torch.cat(sums)

    def last_features(self, prefix: Tensor, texts: list[str]) -> Tensor:
        """The feature of each text's last token, which has seen the video and the whole text."""
        found = []
        for tokens, features in self._read(prefix, CAPTION, texts):
            found.append(features[torch.arange(len(tokens)), (tokens >= 0).sum(1) - 1])
        return torch.cat(found)

    @torch.no_grad()
    def generate(self, prefix: Tensor, prompt: str, longest: int) -> list[str]:
        """The likeliest token, again and again."""
        texts = []
        for block in prefix.split(self._rows_at_once):
            embedded, tokens = self._prompted(block, prompt), block.new_zeros(len(block), 0).long()
            while tokens.shape[1] < longest and not (tokens == self.end).any(1).all():
                chosen = self.logits(self.features(embedded)[:, -1]).argmax(1, keepdim=True)
                tokens = torch.cat([tokens, chosen], 1)
                embedded = torch.cat([embedded, self.embedding(chosen)], 1)
            for row in tokens.tolist():
                texts.append(self.decode(row[: row.index(self.end)] if self.end in row else row))
        return texts

    @property
    def _rows_at_once(self) -> int:
        return max(1, min(256, (1 << 21) // self.embedding.num_embeddings))

    def _prompted(self, prefix: Tensor, prompt: str) -> Tensor:
        words = self.embedding(torch.tensor(self.encode(prompt), device=prefix.device))
        return torch.cat([prefix, words.expand(len(prefix), -1, -1)], 1)

    def _read(
        self, prefix: Tensor, prompt: str, texts: list[str]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """In blocks: tokens padded with −100, and the features from the prompt's last token on."""
        known = {t: torch.tensor([*self.encode(f" {t}")[:MAX_TOKENS], self.end]) for t in {*texts}}
        for start in range(0, len(texts), self._rows_at_once):
            rows = slice(start, start + self._rows_at_once)
            tokens = pad_sequence([known[t] for t in texts[rows]], True, -100).to(prefix.device)
            opening = self._prompted(prefix[rows], prompt)
            features = self.features(torch.cat([opening, self.embedding(tokens.clamp(min=0))], 1))
            yield tokens, features[:, opening.shape[1] - 1 :]


class TinyDecoder(Decoder):
    """Two layers over the words of the generated titles."""

    WIDTH = 32
    end = 0

    def __init__(self) -> None:
        super().__init__()
        vocabulary = {word for scene in SCENES for word in title_of(scene).split()}
        self.words = ["<end>", CAPTION, CATEGORY, *sorted(vocabulary)]
        self.embedding = nn.Embedding(len(self.words), self.WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * MAX_TOKENS, self.WIDTH) * 0.02)
        self.attention = nn.ModuleList(Attention(self.WIDTH, 2) for _ in range(2))
        self.mlps = nn.ModuleList(feed_forward(self.WIDTH) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(self.WIDTH), nn.Linear(self.WIDTH, len(self.words))

    def encode(self, text: str) -> list[int]:
        return [self.words.index(word) for word in text.split()]

    def decode(self, tokens: list[int]) -> str:
        return " ".join(self.words[token] for token in tokens)

    def features(self, embedded: Tensor) -> Tensor:
        x = embedded + self.positions[: embedded.shape[1]]
        for attend, mlp in zip(self.attention, self.mlps, strict=True):
            x = x + attend(x, causal=True)
            x = x + mlp(x)
        return self.norm(x)

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features)


def tiny_decoder(prefix: int) -> TinyDecoder:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # every party trains its own copy, and must get the same
    try:
        return deepcopy(_pretrained(prefix))
    finally:
        torch.set_num_threads(threads)


@cache
@torch.enable_grad()
def _pretrained(prefix: int) -> TinyDecoder:
    """On text alone: from a scene's keywords in any order, write its title or its category."""
    with seeded_torch(0, "tiny decoder"):
        decoder = TinyDecoder()
        keywords = torch.tensor([decoder.encode(" ".join(scene)) for scene in SCENES])
        optimizer = torch.optim.Adam(decoder.parameters(), 0.01)
        for step in range(200):
            scenes = torch.randint(len(SCENES), (32,))
            order = torch.rand(32, max(prefix, 5)).argsort(1)[:, :prefix] % 5
            context = decoder.embedding(keywords[scenes].gather(1, order))
            prompt, write = (CAPTION, title_of) if step % 3 else (CATEGORY, category_of)
            optimizer.zero_grad()
            decoder.surprise(context, prompt, [write(SCENES[n]) for n in scenes]).mean().backward()
            optimizer.param_groups[0]["lr"] = 0.01 * min(1, (200 - step) / 100)
            optimizer.step()
    decoder.zero_grad()
    return decoder
