"""The design matrix: a formula's terms as columns, with treatment coding for levels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product

import numpy as np

from fedlab.core import InputError, suggest
from fedlab.data.spelling import places_among
from fedlab.data.table import require_room

from .formula import Factor, Formula, Term, columns_of, term_name
from .frame import Frame

MAX_COEFFICIENTS = 500

Levels = Mapping[str, Sequence[str]]
"""By the name of each factor that has any."""
Part = tuple[Factor, int | None]
"""A factor of numbers, or the indicator of one level."""


class Design:
    def __init__(self, formula: Formula, levels: Levels) -> None:
        self.formula = formula
        self.levels = {
            factor: _reference_first(factor, levels[factor.name])
            for factor in formula.factors
            if factor.name in levels
        }
        self.names: list[str] = []
        self.labels: list[str] = []
        """The names again, for a reader: "stage: II vs I" in place of "C(stage)[T.II]"."""
        self.columns: list[list[Part]] = []
        spanned: set[frozenset[Factor]] = {frozenset()} if formula.has_baseline else set()
        for term in formula.terms:
            for coding in _codings(term, self.levels, spanned):
                self._add(term, coding)

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def terms(self) -> list[Term]:
        """For each column, the factors that it multiplies."""
        return [tuple(factor for factor, _ in parts) for parts in self.columns]

    def comparable(self, site_names: Sequence[str]) -> np.ndarray:
        """For each coefficient, whether a site could estimate it alone. Not so the intercept."""
        used = map(columns_of, self.terms)
        return np.array([bool(names) and {*names}.isdisjoint(site_names) for names in used])

    def matrix(self, frame: Frame) -> np.ndarray:
        """A row with a level that the design does not know has NaN."""
        require_room((len(frame), len(self)), "the design matrix")
        codes = {factor: frame.codes(factor, levels) for factor, levels in self.levels.items()}
        numbers = {f: frame.numbers(f) for f in self.formula.factors if f not in self.levels}
        x = np.ones((len(frame), len(self)), order="F")
        for column, parts in zip(x.T, self.columns, strict=True):
            for factor, level in parts:
                column *= numbers[factor] if level is None else codes[factor] == level
        for own in codes.values():
            x[own < 0] = np.nan
        return x

    def offset(self, frame: Frame) -> np.ndarray:
        return sum(map(frame.numbers, self.formula.offsets), np.zeros(len(frame)))

    def _add(self, term: Term, coding: dict[Factor, bool]) -> None:
        choices: list[Sequence[tuple[Part, str]]] = []
        for factor in term:
            if factor not in self.levels:
                choices.append([((factor, None), factor.name)])
            elif factor in coding:
                levels, first = self.levels[factor], 0 if coding[factor] else 1
                mark = "" if coding[factor] else "T."
                named = enumerate(f"{factor.name}[{mark}{level}]" for level in levels)
                choices.append([((factor, at), name) for at, name in named][first:])
        if len(self) + math.prod(map(len, choices)) > MAX_COEFFICIENTS:
            raise InputError(
                f"with '{term_name(term)}', the formula has more than {MAX_COEFFICIENTS} "
                "coefficients. Take terms out, or merge levels."
            )
        for chosen in product(*choices[::-1]):  # the first factor changes fastest
            self.columns.append([part for part, _ in chosen[::-1]])
            self.names.append(":".join(name for _, name in chosen[::-1]) or "Intercept")
            labels = (self._label(*part, coding) for part, _ in chosen[::-1])
            self.labels.append(" × ".join(labels) or "Intercept")

    def _label(self, factor: Factor, level: int | None, coding: Mapping[Factor, bool]) -> str:
        if level is None:
            return factor.label
        levels = self.levels[factor]
        return f"{factor.label}: {levels[level]}" + ("" if coding[factor] else f" vs {levels[0]}")


def _reference_first(factor: Factor, levels: Sequence[str]) -> list[str]:
    if factor.reference is None:
        return [*levels]
    if (place := places_among([factor.reference], levels)[0]) < 0:
        hint = suggest(factor.reference, levels)
        raise InputError(f"no row of '{factor.name}' has the level '{factor.reference}'. {hint}")
    return [levels[place], *levels[:place], *levels[place + 1 :]]


def _codings(
    term: Term, levelled: Mapping[Factor, object], spanned: set[frozenset[Factor]]
) -> Iterator[dict[Factor, bool]]:
    """Blocks of columns that add to the earlier terms just what this one lacks there.

    A block says of each factor in it whether it keeps all levels, or drops the reference. A term
    spans a product of contrasts for each subset of its factors with levels. Those that are not
    `spanned` yet are needed, and a block B beside B × contrasts(F) is B × all levels of F.
    """
    with_levels = [factor for factor in term if factor in levelled]
    amounts, blocks = {*term} - {*with_levels}, []
    for size in range(len(with_levels) + 1):
        for subset in combinations(with_levels, size):
            if (key := frozenset({*subset, *amounts})) not in spanned:
                spanned.add(key)
                blocks.append(dict.fromkeys(subset, False))
    while pair := next((pair for pair in combinations(blocks, 2) if _extends(*pair)), None):
        smaller, larger = pair
        larger |= dict.fromkeys(larger.keys() - smaller.keys(), True)
        blocks.remove(smaller)
    yield from blocks


def _extends(smaller: dict[Factor, bool], larger: dict[Factor, bool]) -> bool:
    added = [*(larger.keys() - smaller.keys())]
    return len(added) == 1 and not larger[added[0]] and smaller.items() <= larger.items()
