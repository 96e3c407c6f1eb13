from pydantic import Field

from fedlab.core import LocalRun, Property

from .lsgd_pfl import PrivateParameters


class FedRep(PrivateParameters):
    """A shared body and personal heads, trained in turn: first the head, then the body.

    Collins, Hassani, Mokhtari and Shakkottai 2021, "Exploiting Shared Representations for
    Personalized Federated Learning".
    """

    head_work: int = Field(5, ge=1)
    """The head gets this many times the epochs or steps of [train]."""

    def needs(self) -> dict[str, str]:
        return {Property.DESCENTS: "FedRep trains the head and the body in turn"}

    def train(self, local: LocalRun) -> None:
        head = [name for name in local.y if name not in local.x]
        local.descend(only=head, times=self.head_work)
        local.descend(only=local.x)
