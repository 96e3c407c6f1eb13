"""The [clock] table."""

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from fedlab.base.errors import InputError

from .settings import FilePath, Settings

if TYPE_CHECKING:
    from .learning import LearningExperiment

MAX_SECONDS = 1e9


class Clock(Settings):
    """Simulated time: how long clients take, when they are there, and whom the server waits for."""

    speed: float = Field(100.0, gt=0)
    """The rows that the median client trains on in a second."""
    speed_spread: float = Field(0.0, ge=0, le=10)
    """Speeds are log-normal over clients, with this standard deviation of the logarithm."""
    jitter: float = Field(0.0, ge=0, le=10)
    """The same for one client's speed from round to round."""
    download: float = Field(20.0, gt=0)
    """The median client's bandwidth from the server, in Mbit/s."""
    upload: float = Field(5.0, gt=0)
    """Its bandwidth to the server, in Mbit/s."""
    bandwidth_spread: float = Field(0.0, ge=0, le=10)
    """As speed_spread, for both directions together."""
    availability: float = Field(1.0, gt=0, le=1)
    """The share of each period for which a client is online, in one stretch at its own hour."""
    period: float | None = Field(None, ge=1e-3, le=MAX_SECONDS)
    """The seconds after which availability repeats. By default a day, or the trace's length."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The probability that a client vanishes before it has reported."""
    stragglers: float = Field(0.0, ge=0, le=1)
    """This share of each cohort gets through only a uniform part of its work by the deadline."""
    trace: FilePath | None = None
    """A CSV file of devices, whose values take the place of the distributions above."""

    deadline: float | None = Field(None, gt=0, le=MAX_SECONDS)
    """The seconds that a client has, from the start of its download to the end of its upload."""
    partial_work: bool = False
    """A client that would miss the deadline takes fewer steps, and reports in time."""
    over_selection: float = Field(1.0, ge=1, le=1000)
    """Ask this many times clients.per_round, and go on when clients.per_round have reported."""
    buffer: int | None = Field(None, ge=1)
    """FedBuff: clients.per_round clients work at any time, and this many updates make a round."""
    staleness_exponent: float = Field(0.5, ge=0)
    """FedBuff scales an update that is τ rounds old by (1 + τ) to the minus this power."""
    max_staleness: int | None = Field(None, ge=0)
    """FedBuff discards an update that is more rounds old."""
    max_seconds: float | None = Field(None, gt=0)
    """Stop after the round in which this much simulated time has passed."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in self._changed("partial_work", "stragglers") if not self.deadline else ():
            raise ValueError(f"{key} needs a deadline. Set clock.deadline, in seconds.")
        for key in self._changed("staleness_exponent", "max_staleness") if not self.buffer else ():
            raise ValueError(f"{key} is a setting of FedBuff. Set clock.buffer too.")
        if self.buffer and self.over_selection > 1:
            raise ValueError(
                "over_selection is for rounds that wait. With a buffer, raise clients.per_round."
            )
        return self

    def check(self, experiment: "LearningExperiment") -> None:
        """Raise InputError for the parts of an experiment that cannot work with this clock."""
        name, count = experiment.strategy.name, experiment.clients.count
        if "gather" in experiment.strategy.needs():
            raise refusal("strategy", f"{name} draws its own clients, which the clock cannot time")
        if experiment.secure_aggregation:
            raise refusal("secure_aggregation", "its exchanges of keys and shares are not timed")
        choosing = self._changed("buffer", "deadline", "over_selection", "dropout", "availability")
        penalty = getattr(experiment, "penalty", None)
        clashes = {
            "privacy": experiment.privacy and "ε is accounted for cohorts that are drawn blindly",
            "sampler": experiment.sampler and "a sampler draws the cohort too",
            "penalty": getattr(penalty, "scope", "") == "global"
            and "penalty.scope=global needs the cohort's sums before anyone trains",
        }
        for table, why in clashes.items():
            for key in [*choosing, *self._changed("trace")] if why else ():
                raise refusal(table, f"clock.{key} decides who takes part, but {why}")
        if self.buffer and experiment.aggregator:
            raise refusal(
                "aggregator", "it compares updates, but those in a buffer are of different models"
            )
        if self.buffer and self.buffer > count:
            raise InputError(
                f"clock.buffer is {self.buffer}, but a buffer holds at most one update from each "
                f"of the {count} clients. Lower it."
            )
        if self.buffer and (experiment.quorum or 0) > self.buffer:
            raise InputError(
                f"quorum is {experiment.quorum}, but clock.buffer is {self.buffer}. Lower it."
            )

    def _changed(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) != Clock.model_fields[key].default]


def refusal(table: str, reason: str) -> InputError:
    return InputError(f"[clock] and [{table}] cannot work together: {reason}.")
