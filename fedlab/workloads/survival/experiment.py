"""The settings of `survival`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, field_validator

from ..glm.experiment import RegressionExperiment, RegressionSettings
from ..glm.expressions import SITE
from ..glm.formula import Factor, Formula, columns_of, parse_formula, parse_variable
from .cox import Cox


class Survival(RegressionSettings):
    """Times to an event, some of which are censored."""

    time: str
    """The column with each row's time to the event, or to the end of its follow-up."""
    event: str
    """The column that is 1 for an event and 0 if censored, or a condition: "I(status == 2)"."""
    by: str | None = None
    """The column or condition whose groups get a curve each, and a log-rank test."""
    formula: str | None = None
    """The terms of a Cox regression, as in "age + sex + C(stage)". Each client is a stratum."""
    step: float | None = Field(None, gt=0)
    """The curves' times are rounded up to multiples of this. By default, as fine as can be."""

    @field_validator("time", "event", "by")
    @classmethod
    def _names_a_variable(cls, text: str | None) -> str | None:
        if text is not None:
            parse_variable(text)
        return text

    @field_validator("formula")
    @classmethod
    def _parses(cls, text: str | None) -> str | None:
        if text is None:
            return None
        if text.partition("~")[0].strip().startswith("Surv(") or parse_formula(text).outcome:
            raise ValueError(
                'write only the terms, as in "age + sex". survival.time and survival.event name '
                "the outcome."
            )
        if not any(terms := parse_formula(text).terms):
            raise ValueError('it needs a term, as in "age + sex".')
        if any(columns_of(term) == [SITE] for term in terms):
            raise ValueError(
                "each site has a baseline hazard of its own, so `site` has no coefficient. Take "
                "it out. It may be part of an interaction, as in age + age:site."
            )
        return text


class SurvivalExperiment(RegressionExperiment):
    """Kaplan-Meier curves, the log-rank test, and Cox regression stratified by site."""

    server_half: ClassVar[str] = "fedlab.server.survival.half:SurvivalServer"
    client_half: ClassVar[str] = "fedlab.clients.survival.half:SurvivalClients"
    headline: ClassVar[tuple[str, ...]] = ("concordance", "log_rank_p")

    survival: Survival

    @classmethod
    def defaults(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        return super().defaults(raw) | {"survival": {"ridge": 0.0}}  # so a missing key is named

    @property
    def regression(self) -> Survival:
        return self.survival

    @property
    def formula(self) -> Formula:
        """The baseline hazard takes the intercept's place: levels are coded as beside one."""
        written = parse_formula(self.survival.formula or "1")
        return replace(written, terms=tuple(filter(None, written.terms)), has_baseline=True)

    @property
    def outcomes(self) -> list[Factor]:
        return [parse_variable(self.survival.time), parse_variable(self.survival.event)]

    @property
    def groups(self) -> Factor | None:
        by = self.survival.by
        return None if by is None else replace(parse_variable(by), categorical=True)

    @property
    def always_needed(self) -> list[Factor]:
        """Those of the curves. A row that misses only a term of the formula is still in them."""
        return [*self.outcomes, *filter(None, [self.groups])]

    @property
    def factors(self) -> list[Factor]:
        return [*self.always_needed, *self.inputs]

    @property
    def likelihood(self) -> Cox:
        return Cox()
