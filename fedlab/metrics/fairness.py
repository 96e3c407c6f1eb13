"""The statistics of Buyl, Defrance and De Bie 2024, "fairret: a Framework for Differentiable
Fairness Regularization Terms".

    γ_k = E[S_k (α₀ + h β₀)] / E[S_k (α₁ + h β₁)]

h is the probability of the positive class, and S_k a row's membership of group k. The overall γ̄
has S = 1. A model is fair if every γ_k equals it, and v_k = |γ_k / γ̄ − 1| is a violation.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import torch
from pydantic import PrivateAttr
from torch import Tensor

from fedlab.core import InputError, Metric, Plot, Rows, Schema, Settings, Task, suggest
from fedlab.core.metric import classifying
from fedlab.data.sensitive import groups_of

Statistic = Literal[
    "demographic-parity",
    "equal-opportunity",
    "false-positive-parity",
    "predictive-parity",
    "false-omission-parity",
    "accuracy-equality",
    "treatment-equality",
]
COEFFICIENTS: dict[Statistic, Callable[[Tensor], tuple[Any, ...]]] = {  # α₀, β₀, α₁, β₁
    "demographic-parity": lambda y: (0, 1, 1, 0),
    "equal-opportunity": lambda y: (0, y, y, 0),
    "false-positive-parity": lambda y: (0, 1 - y, 1 - y, 0),
    "predictive-parity": lambda y: (0, y, 0, 1),
    "false-omission-parity": lambda y: (y, -y, 1, -1),
    "accuracy-equality": lambda y: (1 - y, 2 * y - 1, 1, 0),
    "treatment-equality": lambda y: (y, -y, 0, 1 - y),
}
_PLOTTED_GROUPS = 24


class GroupStatistic(Settings):
    """What the fairness metric and the penalties share."""

    statistic: Statistic = "demographic-parity"
    """What should be the same in all groups of data.sensitive."""
    given: str | None = None
    """Compare only the rows of this group, as in "age-band=young", over the other columns."""

    _positive: int = PrivateAttr(1)
    _groups: dict[str, int] = PrivateAttr(default_factory=dict)
    _given: int | None = PrivateAttr(None)
    _columns: list[str] = PrivateAttr(default_factory=list)

    def fitted(self, schema: Schema, task: Task) -> Self:
        fitted, groups = self.model_copy(), groups_of(schema.sensitive)
        fitted._positive = classifying(task, "fairness").positive_class
        if len(schema.outputs) != 2:
            raise InputError(f"fairness needs two classes, but there are {len(schema.outputs)}.")
        if self.given is not None:
            if self.given not in groups:
                hint = suggest(self.given, groups)
                raise InputError(f"given: data.sensitive has no group '{self.given}'. {hint}")
            fitted._given = list(groups).index(self.given)
        fixed = groups.get(self.given or "")
        fitted._groups = {name: k for k, name in enumerate(groups) if groups[name] != fixed}
        if not fitted._groups:
            raise InputError("fairness needs groups to compare. Name a column in data.sensitive.")
        fitted._columns = [groups[name] for name in fitted._groups]
        return fitted

    def log_odds(self, outputs: Tensor) -> Tensor:
        return (outputs[:, self._positive] - outputs[:, 1 - self._positive]).double()

    def members(self, rows: Rows) -> Tensor:
        """S, by row and group. The first group is everybody."""
        assert rows.sensitive is not None
        s = rows.sensitive.double()
        members = torch.cat([torch.ones_like(s[:, :1]), s[:, [*self._groups.values()]]], 1)
        return members if self._given is None else members * s[:, [self._given]]

    def counted(self, rows: Rows) -> Tensor:
        """By row and set of rows whose sums the server can work out: everybody, each group, and
        for each column the rows that are in none of its groups."""
        inside = self.members(rows) != 0
        everybody, groups = inside[:, 0], inside[:, 1:]
        rests = [
            everybody & ~groups[:, [own == column for own in self._columns]].any(1)
            for column in dict.fromkeys(self._columns)
        ]
        return torch.cat([inside, torch.stack(rests, 1)], 1)

    def coefficients(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """α and β, each by (numerator or denominator, row)."""
        y = (rows.targets == self._positive).double()
        found = torch.stack([torch.zeros_like(y) + one for one in COEFFICIENTS[self.statistic](y)])
        return found[0::2], found[1::2]

    def sums(self, h: Tensor, rows: Rows) -> Tensor:
        """The numerators and the denominators of γ̄ and of every γ_k."""
        alpha, beta = self.coefficients(rows)
        return (alpha + h * beta) @ self.members(rows)

    def statistics(self, outputs: Tensor, rows: Rows) -> dict[str, Tensor]:
        """`rows` counts each group by label, so that a site can hold back the sums of a few."""
        inside, positive = self.counted(rows), rows.targets == self._positive
        return {
            "scores": self.sums(self.log_odds(outputs).sigmoid(), rows),
            "rows": torch.stack([inside[positive].sum(0), inside[~positive].sum(0)]),
        }


class Fairness(GroupStatistic, Metric):
    """The largest violation over the groups of data.sensitive, by probabilities and decisions."""

    def statistics(self, outputs: Tensor, rows: Rows) -> dict[str, Tensor]:
        chosen, found = outputs.argmax(1) == self._positive, super().statistics(outputs, rows)
        inside, positive = self.counted(rows), rows.targets == self._positive
        cells = [inside[(positive == y) & (chosen == h)].sum(0) for y in (0, 1) for h in (0, 1)]
        return found | {"decisions": self.sums(chosen.double(), rows), "rows": torch.stack(cells)}

    def pooled(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        name = self.statistic.replace("-", "_")
        return {
            f"{name}_{kind}": max(violations(totals[table]).tolist(), default=math.nan)
            for kind, table in (("violation", "scores"), ("decision_violation", "decisions"))
        }

    def plots(self, totals: Mapping[str, Tensor]) -> list[Plot]:
        title, plots = self.statistic.replace("-", " ").capitalize(), []
        for table, what in (("scores", "probabilities"), ("decisions", "decisions")):
            overall, *rates = (totals[table][0] / totals[table][1]).tolist()
            found = {
                n: rate for n, rate in zip(self._groups, rates, strict=True) if rate < math.inf
            }
            worst = sorted(found, key=lambda name: -abs(found[name] - overall))[:_PLOTTED_GROUPS]
            bars = {"all rows": overall} | {name: found[name] for name in found if name in worst}
            caption = "A fair model's bars are equally long."
            if len(worst) < len(found):
                caption += f" These are the {len(worst)} furthest of {len(found)} groups."
            plots.append(Plot(f"{title}, by {what}", "statistic", bars=bars, caption=caption))
        return plots


def violations(sums: Tensor) -> Tensor:
    """v_k for each group that has a statistic."""
    defined = sums[1] > 0
    if not defined[0]:
        return sums[0, :0]
    rates = sums[0, defined] / sums[1, defined]
    return (rates[1:] / rates[0] - 1).abs() if rates[0] != 0 else rates[1:].abs()
