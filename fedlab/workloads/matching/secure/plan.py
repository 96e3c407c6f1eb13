"""How many rounds and passes a secure run has, and what they will cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .layout import TAGS, Grid

MAX_NODES = 15_000
BUCKETS = 512
"""The columns of a sketch, unless the smaller graph has fewer nodes."""
LARGE_PAIRS = 25_000_000
"""Past this many pairs of nodes a pass is costly, and a run has fewer rounds."""
LAST_PASSES = 12
BATCH_BYTES = 200_000_000
"""Matchings share their exchanges while a pass of all of them moves less than this."""

_USUAL_FEATURES = 100  # columns, for the estimate alone
_SET_UP_EXCHANGES = 5  # three for the keys, and two for the result


@dataclass(frozen=True)
class Plan:
    rounds: int
    """With the last one, whose pairs are the result."""

    @classmethod
    def of(cls, nodes: Sequence[int], attributes: bool) -> "Plan":
        second, first = sorted(nodes)[-2:]
        if first * second <= LARGE_PAIRS:
            return cls(15)
        return cls(7 if attributes else 11)

    def passes(self, round: int) -> int:
        return LAST_PASSES if round == self.rounds else 2

    def traffic(self, grids: Sequence[Grid]) -> int:
        """The expected bytes, up and down together."""
        return sum(pass_bytes(one) for left in self._expected(grids) for one in left)

    def exchanges(self, grids: Sequence[Grid]) -> int:
        return _SET_UP_EXCHANGES + sum(
            2 + max(len(one.pieces()) for one in left)
            for batch in batches(grids)
            for left in self._expected([grids[index] for index in batch])
        )

    def _expected(self, grids: Sequence[Grid]) -> Iterator[Sequence[Grid]]:
        """The grids of each pass, if it matches half of the nodes that it could."""
        for round in range(1, self.rounds + 1):
            left = grids
            for _ in range(self.passes(round)):
                if left := [grid for grid in left if min(grid)]:
                    yield left
                    left = [Grid(*(n - (min(grid) + 1) // 2 for n in grid)) for grid in left]


def noise(place: int, last: bool) -> int:
    """The most levels that chance adds to a pair in a round's pass number `place`, from 0."""
    return min(7 * place // 10 if last else 2 * place, 10)


def pass_bytes(grid: Grid) -> int:
    """Corrections and shares, vectors, tags, and queries."""
    vectors = 4 * sum(grid) * (min(BUCKETS, *grid) + _USUAL_FEATURES)
    queries = sum(8 * nodes * words for nodes, words in map(grid.query_shape, range(2)))
    return 10 * grid.rows * grid.columns + vectors + 8 * TAGS * grid.comparisons() + queries


def batches(grids: Sequence[Grid]) -> list[list[int]]:
    """Which matchings go side by side. Memory then does not grow with the number of graphs."""
    found: list[list[int]] = []
    room = 0
    for index, grid in enumerate(grids):
        if pass_bytes(grid) > room:
            found.append([])
            room = BATCH_BYTES
        found[-1].append(index)
        room -= pass_bytes(grid)
    return found


def traffic_text(size: int) -> str:
    if size < 1e9:
        return f"{max(round(size / 1e6), 1)} MB"
    return f"{size / 1e9:,.1f} GB" if size < 1e12 else f"{size / 1e12:,.1f} TB"


def too_large(nodes: Sequence[int], attributes: bool) -> str | None:
    """Why graphs of these sizes do not fit the secure mode, if they do not."""
    if max(nodes) <= MAX_NODES:
        return None
    grids = [Grid(n, m) for place, n in enumerate(nodes) for m in nodes[place + 1 :]]
    traffic = Plan.of(nodes, attributes).traffic(grids)
    return (
        f"the secure mode takes graphs of up to {MAX_NODES:,} nodes, and one has {max(nodes):,}: "
        f"the run would need about {traffic_text(traffic)} of traffic"
    )
