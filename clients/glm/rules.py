"""What a site with a threshold refuses to fit, as the sums would tell of too few people.

A sum over rows cannot be rounded or left out without changing the estimates. So a site sends all
of them or none, and its refusal names the term, but no level and no count.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from fedlab.protocol.disclosure import Disclosure, SiteRule, headcount
from fedlab.workloads.glm.expressions import CONDITIONS
from fedlab.workloads.glm.formula import Factor, Term, term_name
from fedlab.workloads.glm.frame import Frame
from fedlab.workloads.glm.newton import aliased

PEOPLE_PER_COEFFICIENT = 3
LEAST_IN_SMALL_UPDATES = 3
"""Where a site allows small updates, so many people may have a level or a value of a term."""
_NEARLY_ALL = 0.99


class Rules:
    """Those of one site, for the rows of one frame."""

    def __init__(self, disclosure: Disclosure, frame: Frame, people: np.ndarray | None) -> None:
        self._rules, self._frame, self._least = disclosure, frame, disclosure.min_count
        self._people = None if people is None else np.unique(people, return_inverse=True)[1]
        self._count = len(frame) if people is None else len(np.unique(people))

    def check_terms(self, terms: Sequence[Term], are_updates: bool = False) -> None:
        """Gradients and Hessians `are_updates` of a model. Counts that are published are not."""
        if self._rules.too_few(self._count):
            raise SiteRule(
                f"fewer than {self._least} of its people have all the columns that the run uses. "
                "Take out the columns that it mostly lacks, or run without this site."
            )
        if not self._count:
            return
        own = self
        if are_updates and self._rules.small_updates and self._least > LEAST_IN_SMALL_UPDATES:
            lenient = replace(self._rules, min_count=LEAST_IN_SMALL_UPDATES)
            own = Rules(lenient, self._frame, self._people)
        own._check_cells(terms)

    def _check_cells(self, terms: Sequence[Term]) -> None:
        for term in terms:
            cells, amount = self._cells(term)
            if self.has_few(cells):
                raise SiteRule(
                    f"'{term_name(term)}' has a level or a value that fewer than {self._least} "
                    "of its people have. Merge levels with I(), take it out, run without this "
                    "site, or agree with it on a lower min_count."
                )
            if self.has_few(_unusual(cells, amount)) or any(map(self._singles_out, term)):
                raise self._refusal(term_name(term))

    def check_pairs(self, terms: Sequence[Term]) -> None:
        """The Hessian counts the people in each cell of two terms, and so does the gradient for a
        term and the outcome. Only without masks are these the site's own cells."""
        groups = {term: self._groups(term) for term in terms if self._count}
        for one, other in combinations((term for term, own in groups.items() if own.any()), 2):
            if self.has_few(_crossed(groups[one], groups[other])):
                raise SiteRule(
                    f"its sums would show a combination of '{term_name(one)}' and "
                    f"'{term_name(other)}' that fewer than {self._least} of its people have. Set "
                    "secure_aggregation.name=bonawitz, so that the server sees only totals."
                )

    def has_small_cell(self, term: Term, outcome: Factor) -> bool:
        return self.has_few(_crossed(self._groups(term), self._groups((outcome,))))

    def check_design(self, x: np.ndarray, names: Sequence[str]) -> None:
        """`names` has the term of each column."""
        if not self._count:
            return
        x = np.column_stack([np.ones(len(x)), x - np.median(x, axis=0)])
        kept = sorted({*range(x.shape[1])} - aliased(x.T @ x).keys())
        if len(kept) * PEOPLE_PER_COEFFICIENT > self._count:
            raise SiteRule(
                f"it has fewer than {PEOPLE_PER_COEFFICIENT} people for each coefficient, so its "
                "sums would come close to its rows. Take terms out, or run without this site."
            )
        # A row's leverage is 1 if some combination of the columns is 0 in every other row.
        q = np.linalg.qr(x[:, kept])[0]
        people = np.arange(len(x)) if self._people is None else self._people
        for person in np.flatnonzero(np.bincount(people, (q**2).sum(1)) > _NEARLY_ALL):
            own = q[people == person]
            for last in range(1, len(kept)):
                if np.linalg.norm(own[:, : last + 1], 2) ** 2 > _NEARLY_ALL:
                    raise self._refusal(names[kept[last] - 1])

    def rests_on_few(self, weights: np.ndarray) -> bool:
        """Whether fewer people than the threshold have nearly all the weight of the rows."""
        by_person = weights if self._people is None else np.bincount(self._people, weights)
        return bool(np.sort(by_person)[::-1][: self._least - 1].sum() > _NEARLY_ALL * weights.sum())

    def has_few(self, groups: np.ndarray) -> bool:
        """From each row's group, or −1 for none."""
        return bool(self._rules.too_few(headcount(groups, 0, self._people)).any())

    def _cells(self, term: Term) -> tuple[np.ndarray, np.ndarray]:
        """Each row's cell by the factors with levels or two values, and the others' product."""
        cells, amount = np.zeros(len(self._frame), np.int64), np.ones(len(self._frame))
        for own in map(self._frame.factors.__getitem__, term):
            distinct, codes = np.unique(own.values, return_inverse=True)
            if own.levels is not None or len(distinct) <= 2:
                cells = _crossed(cells, codes)
            else:
                amount = amount * own.values
        return cells, amount

    def _groups(self, term: Term) -> np.ndarray:
        cells, amount = self._cells(term)
        return np.where(amount == 0, -1, cells)

    def _singles_out(self, factor: Factor) -> bool:
        """A rare condition may hide in a sum, as in I(age + (id == 7))."""
        return any(
            self.has_few(part.evaluate(self._frame.columns, len(self._frame)).values)
            for part in factor.expression.walk()
            if part.operation in CONDITIONS
        )

    def _refusal(self, name: str) -> SiteRule:
        return SiteRule(
            f"'{name}' sets fewer than {self._least} of its people apart from the rest. Change "
            "it, take it out, or run without this site."
        )


def _crossed(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    cells = np.unique(one * (other.max(initial=0) + 1) + other, return_inverse=True)[1]
    return np.where((one < 0) | (other < 0), -1, cells)


def _unusual(cells: np.ndarray, amount: np.ndarray) -> np.ndarray:
    """The cell of each row whose amount is not that of most rows in it, and −1 for the others."""
    usual = np.array([np.median(amount[cells == cell]) for cell in range(cells.max() + 1)])
    is_common = np.bincount(cells, amount == usual[cells]) > np.bincount(cells) / 2
    return np.where(is_common[cells] & (amount != usual[cells]), cells, -1)
