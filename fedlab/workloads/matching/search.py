"""Each row's best columns under a score, found tile by tile so that no n × n array exists."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedlab.base.compiled import compiled

EXHAUSTIVE_CELLS = 500_000_000
"""Up to this many pairs, every one is scored. Above it, only those in nearby clusters."""
TIE = 2e-5
"""Scores this close are equal but for rounding."""

_TILE_CELLS = 1 << 21
_PROBES = 8
_CARRIED = 3  # of a row's earlier candidates, which a clustered search might not meet again
_GRID = 2.0**16


class Candidates(NamedTuple):
    columns: np.ndarray
    """For each row, its best columns in falling order of score; -1 past the last."""
    scores: np.ndarray
    column_rows: np.ndarray
    """For each column, its best two rows."""
    column_scores: np.ndarray

    def margins(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """A candidate's score, less the best other in its row or column."""
        columns = self.columns[rows, places]
        in_row = self.scores[rows, (places == 0).astype(int)]
        in_column = self.column_scores[columns, (self.column_rows[columns, 0] == rows).astype(int)]
        return self.scores[rows, places] - np.maximum(np.maximum(in_row, in_column), -1.0)


class Score:
    """S = u vᵀ − ½ weight · log(q / mean q + 0.001), where q is the squared distance of x and y.

    So two unrelated nodes score about 0. `sketches` lists (u, v) in parts, the newest first.
    """

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        weight: float = 1.0,
        sketches: list[tuple[np.ndarray, np.ndarray]] | None = None,
    ) -> None:
        self.shape = len(x), len(y)
        self._points, self._weight, self._newest = (x, y), weight, sketches and sketches[0]
        xx, yy = (x * x).sum(1), (y * y).sum(1)
        mean = max(xx.mean() + yy.mean() - 2 * x.mean(0) @ y.mean(0), 1e-12)
        # Alone, the distances need double precision, or near ties would depend on the key.
        kind = np.float32 if sketches else np.float64
        self._x = np.column_stack([x / mean, xx / mean + 1e-3, np.ones(len(x))]).astype(kind)
        self._y = np.column_stack([-2 * y, np.ones(len(y)), yy / mean]).astype(kind)
        self._uv = [np.hstack(side) for side in zip(*sketches or (), strict=True)]

    def tile(self, rows: np.ndarray | slice, columns: np.ndarray | slice) -> np.ndarray:
        products = self._uv[0][rows] @ self._uv[1][columns].T if self._uv else None
        return self._combine(np.matmul(self._x[rows], self._y[columns].T), products)

    def pairs(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.einsum("ij,ij->i", left[rows], right[columns])

        return self._combine(dots(self._x, self._y), dots(*self._uv) if self._uv else None)

    def locations(self) -> list[np.ndarray]:
        """Points that lie close together where the score is high."""
        if not self._newest:
            return list(self._points)
        # The features place the nodes that no anchor has reached yet.
        sides = zip(self._newest, self._points, strict=True)
        return [unit(np.hstack([unit(u), 0.3 * unit(x).astype(np.float32)])) for u, x in sides]

    def _combine(self, q: np.ndarray, products: np.ndarray | None) -> np.ndarray:
        scores = np.log(np.maximum(q, 1e-3, out=q), out=q)
        scores *= -0.5 * self._weight
        if products is None:  # equal nodes get equal scores, whatever the key's rounding
            return (np.rint(scores * _GRID, out=scores) / _GRID).astype(np.float32)
        return np.add(scores, products, out=products)


def unit(rows: np.ndarray) -> np.ndarray:
    """Rows of length 1. Those that are zero but for rounding stay zero."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 1e-5, lengths, np.inf).astype(rows.dtype)


def search(
    score: Score, k: int, rng: np.random.Generator, earlier: np.ndarray | None = None
) -> Candidates:
    """The best k columns of each row. Of equal scores, the one met first stays."""
    n, m = score.shape
    found = Candidates(*_empty(n, max(k, 2)), *_empty(m, 2))
    if n * m <= EXHAUSTIVE_CELLS:
        height, columns = max(_TILE_CELLS // m, 1), np.arange(m)
        for start in range(0, n, height):
            rows = np.arange(start, min(start + height, n))
            _offer_tile(score.tile(rows, slice(None)), rows, columns, found)
        return found
    if earlier is not None:
        for start in range(0, n, 1024):
            rows, places = np.nonzero(earlier[start : start + 1024, :_CARRIED] >= 0)
            columns = earlier[rows + start, places].astype(np.int64)
            _offer_pairs(score.pairs(rows + start, columns), rows + start, columns, found)
    for rows, columns in _cluster_tiles(*score.locations(), rng=rng):
        _offer_tile(score.tile(rows, columns), rows, columns, found)
    return found


def compile_search() -> None:
    found, index = Candidates(*_empty(1, 2), *_empty(1, 2)), np.arange(1)
    _offer_tile(np.zeros((1, 1), np.float32), index, index, found)
    _offer_pairs(np.zeros(1, np.float32), index, index, found)


def _empty(count: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    return np.full((count, k), -1, np.int32), np.full((count, k), -np.inf, np.float32)


def _cluster_tiles(
    x: np.ndarray, y: np.ndarray, *, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Columns are clustered by a few steps of k-means, and a row visits its nearest clusters."""
    centres = y[rng.choice(len(y), round(len(y) ** 0.5), replace=False)]
    for _ in range(2):
        members = _groups(_nearest(y, centres, 1), len(centres))
        centres = np.stack([y[own].mean(0) for own in members if len(own)])
    members = _groups(_nearest(y, centres, 1), len(centres))
    visitors = _groups(_nearest(x, centres, min(_PROBES, len(centres))), len(centres))
    for rows, columns in zip(visitors, members, strict=True):
        if len(columns):
            height = max(_TILE_CELLS // max(len(columns), 512), 1)
            for start in range(0, len(rows), height):
                yield rows[start : start + height], columns


def _nearest(points: np.ndarray, centres: np.ndarray, count: int) -> np.ndarray:
    offsets, nearest = (centres * centres).sum(1) / 2, []
    for start in range(0, len(points), 4096):
        distances = offsets - points[start : start + 4096] @ centres.T
        order = distances.argmin(1)[:, None] if count == 1 else distances.argpartition(count - 1)
        nearest.append(order[:, :count].copy())
    return np.concatenate(nearest)


def _groups(choices: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of `count` groups, the rows that chose it."""
    order = np.argsort(choices.ravel(), kind="stable") // choices.shape[1]
    return np.split(order, np.bincount(choices.ravel(), minlength=count).cumsum()[:-1])


@compiled
def _insert(ids: np.ndarray, scores: np.ndarray, owner: int, new: int, score: float) -> None:
    for place in range(ids.shape[1]):
        if ids[owner, place] == new:
            return
    place = ids.shape[1] - 1
    while place and scores[owner, place - 1] < score:
        ids[owner, place], scores[owner, place] = ids[owner, place - 1], scores[owner, place - 1]
        place -= 1
    ids[owner, place], scores[owner, place] = new, score


@compiled
def _offer_tile(tile: np.ndarray, rows: np.ndarray, columns: np.ndarray, found: Candidates) -> None:
    row_ids, row_scores, column_ids, column_scores = found
    column_bars = column_scores[:, -1][columns]
    for i, row in enumerate(rows):
        bar = row_scores[row, -1]
        for j in range(len(columns)):
            score = tile[i, j]
            if score > bar:
                _insert(row_ids, row_scores, row, columns[j], score)
                bar = row_scores[row, -1]
            if score > column_bars[j]:
                _insert(column_ids, column_scores, columns[j], row, score)
                column_bars[j] = column_scores[columns[j], -1]


@compiled
def _offer_pairs(
    scores: np.ndarray, rows: np.ndarray, columns: np.ndarray, found: Candidates
) -> None:
    row_ids, row_scores, column_ids, column_scores = found
    for i, score in enumerate(scores):
        if score > row_scores[rows[i], -1]:
            _insert(row_ids, row_scores, rows[i], columns[i], score)
        if score > column_scores[columns[i], -1]:
            _insert(column_ids, column_scores, columns[i], rows[i], score)
