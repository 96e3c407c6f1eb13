from pydantic import Field

from fedlab.core import LocalRun, Property, Strategy


class FineTuning(Strategy):
    """FedAvg, after which each client trains the global model on its own rows, to use it itself.

    A client does so whenever it scores the model, whether it has taken part or not.
    """

    tuning_work: int = Field(1, ge=1)
    """Fine-tuning takes this many times the epochs or steps of [train]."""

    def needs(self) -> dict[str, str]:
        return {Property.DESCENTS: "fine-tuning passes over the rows again"}

    def adapt(self, local: LocalRun) -> None:
        local.descend(times=self.tuning_work)
