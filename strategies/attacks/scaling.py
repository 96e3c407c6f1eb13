from pydantic import Field

from fedlab.core import Uploads

from .faulty import Faulty


class SignFlip(Faulty):
    """Send −scale times the honest update."""

    scale: float = Field(1.0, gt=0)
    """How many times as long the reversed update is."""

    def send(self, uploads: Uploads) -> None:
        self.multiply(uploads, -self.scale)


class Boost(Faulty):
    """Send scale times the honest update, to outweigh the others (Bhagoji et al. 2019)."""

    scale: float = Field(10.0, gt=0)
    """How many times as long the update is."""

    def send(self, uploads: Uploads) -> None:
        self.multiply(uploads, self.scale)
