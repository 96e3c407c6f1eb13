"""CIDEr-D (Vedantam et al. 2015): how many weighted n-grams a caption gets right."""

import math
from collections import Counter

Words = list[str]
ORDERS = (1, 2, 3, 4)
SIGMA = 6.0


class Cider:
    def __init__(self, references: list[list[Words]]) -> None:
        """Each clip's references. An n-gram weighs less the more clips have it."""
        self._clips = len(references)
        self._having = Counter(
            gram
            for own in references
            for gram in {gram for text in own for n in ORDERS for gram in _grams(text, n)}
        )

    def score(self, caption: Words, references: list[Words]) -> float:
        """From 0 to 10."""
        total = 0.0
        for reference in references:
            penalty = math.exp(-((len(caption) - len(reference)) ** 2) / (2 * SIGMA**2))
            for n in ORDERS:
                own, wanted = self._weights(caption, n), self._weights(reference, n)
                shared = sum(min(own.get(gram, 0), w) * w for gram, w in wanted.items())
                norms = math.hypot(*own.values()) * math.hypot(*wanted.values())
                total += penalty * shared / norms if norms else 0.0
        return 10 * total / (len(ORDERS) * len(references))

    def _weights(self, text: Words, n: int) -> dict[tuple[str, ...], float]:
        return {
            gram: count * math.log(self._clips / max(self._having[gram], 1))
            for gram, count in _grams(text, n).items()
        }


def _grams(text: Words, n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(text[start : start + n]) for start in range(len(text) - n + 1))
