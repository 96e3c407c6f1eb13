"""What a holder computes alone: a vector for each node, whose products with the other's are scores.

Every score must lie in [0, 1], since a level below 0 would wrap around to 63 and win. So each
block has a length of at most 1 and no negative product, and the blocks' weights add up to 1.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from fedlab.workloads.matching.search import unit
from fedlab.workloads.matching.secure.keys import Key
from fedlab.workloads.matching.secure.layout import FRACTION_BITS

from ..features import attribute_hops, degree_column, whitened_orbits

ATTRIBUTE_WEIGHTS = 0.3, 0.35, 0.175, 0.175
"""Of the orbits, then of the attributes 0, 1 and 2 hops away."""
DEGREE_WEIGHT = 0.15
SKETCH_WEIGHT, SKETCH_WEIGHT_WITH_ATTRIBUTES = 0.75, 0.5
REMEMBERED_ROUNDS, MEMORY = 4, 0.6
TOP_LEVEL = 55
"""Of a score of 1. With an offset of 1 and rounding of 2, 32 such weights add up to 2⁶³."""
FIRST_ANCHOR_SHARE = 0.05
MAX_PRICE, FIRST_BAR = 4, 41.0


def features(
    adjacency: csr_array, orbits: np.ndarray, attributes: np.ndarray, larger: bool | None
) -> np.ndarray:
    """F. `larger` is None for graphs of about the same size."""
    white = unit(whitened_orbits(adjacency, orbits))
    found = _weighted([white, np.ones((len(white), 1))], [0.5, 0.5])
    if attributes.shape[1]:
        found = _weighted([found, *attribute_hops(adjacency, attributes)], ATTRIBUTE_WEIGHTS)
    if larger is not None:
        degrees = degree_column(adjacency, larger)
        found = _weighted([found, degrees], [1 - DEGREE_WEIGHT, DEGREE_WEIGHT])
    return found


def starts_with_sketch(known: int, sizes: Sequence[int]) -> bool:
    """A few known pairs would leave most sketches empty, and drown the features in round 1."""
    return known >= FIRST_ANCHOR_SHARE * min(sizes)


def anchor_codes(nodes: int, anchors: list[np.ndarray], buckets: int, key: Key) -> np.ndarray:
    """E. `anchors` lists the nodes of the latest rounds by slot, the newest round first."""
    codes = np.zeros((nodes, buckets), np.float32)
    for age in range(REMEMBERED_ROUNDS):
        own = anchors[min(age, len(anchors) - 1)]
        codes[own, key.of(age).shuffle(len(own)) % buckets] += MEMORY ** (age / 2)
    return codes


def with_sketch(sketch: np.ndarray, found: np.ndarray, attributes: bool) -> np.ndarray:
    weight = SKETCH_WEIGHT_WITH_ATTRIBUTES if attributes else SKETCH_WEIGHT
    return _weighted([unit(sketch), found], [weight, 1 - weight])


def whole_numbers(
    vectors: np.ndarray, prices: np.ndarray | None, noise: int, side: int
) -> np.ndarray:
    """U or V. The product of two rows, over 2¹⁴, is L · score plus an offset from each side."""
    room = 0 if prices is None else MAX_PRICE
    levels = TOP_LEVEL - noise - 4 * room
    # Half a level from each side, so that rounding cannot take a score of 0 below 0.
    offsets = (np.zeros(len(vectors)) if prices is None else prices) + room + 0.5
    one = np.full(len(vectors), 2.0 ** (FRACTION_BITS / 2))
    extra = [offsets * one, one] if side == 0 else [one, offsets * one]
    return np.rint(np.column_stack([vectors * (levels * 2**FRACTION_BITS) ** 0.5, *extra]))


def repriced(
    prices: np.ndarray, bar: float, above: np.ndarray, round: int
) -> tuple[np.ndarray, float]:
    """A node that draws more weight than most gets a lower price. The bar seeks the median."""
    signs = 2.0 * above - 1
    prices = np.clip(prices - 0.9 ** (round - 1) * (signs - signs.mean()), -MAX_PRICE, MAX_PRICE)
    return prices, float(np.clip(bar + 3 * signs.mean(), 1, 61))


def _weighted(blocks: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    scaled = [block * weight**0.5 for block, weight in zip(blocks, weights, strict=True)]
    return np.hstack(scaled, dtype=np.float32)
