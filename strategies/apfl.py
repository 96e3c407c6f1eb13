from collections.abc import Sequence

from pydantic import Field

from fedlab.core import LocalRun, Strategy, Tensors

from .vectors import as_matrix


class APFL(Strategy):
    """Each client uses a mixture of the global model and its own, and learns the proportion.

        m = α_i v_i + (1 − α_i) w_i,   and on each batch, while w_i takes FedAvg's step:
        v_i ← v_i − η α_i ∇f_i(m),   α_i ← α_i − η ⟨v_i − w_i, ∇f_i(m)⟩, kept in [0, 1]

    The personal model is m, as the client's last round left it.

    Deng, Kamani and Mahdavi 2020, "Adaptive Personalized Federated Learning".
    """

    alpha: float = Field(0.5, ge=0, le=1)
    """The share α of a client's own model, at the start."""
    adaptive: bool = True
    """Whether each client learns its α."""

    def keeps(self, name: str, names: Sequence[str]) -> bool:
        return True

    def shares(self, name: str, names: Sequence[str]) -> bool:
        return True

    def client_variables(self, y: Tensors) -> dict[str, Tensors]:
        alpha = next(iter(y.values())).new_tensor(self.alpha).float()
        return {"v": y, "mixture": Tensors(alpha=alpha)}

    def train(self, local: LocalRun) -> None:
        local.load(local.x)
        local.descend(correction=self.gradient)
        local.scratch["delta"] = local.delta()
        local.metrics["alpha"] = alpha = local.state["mixture"]["alpha"]
        local.y += (local.state["v"] - local.y) * alpha

    def gradient(self, g: Tensors, local: LocalRun) -> Tensors:
        alpha, gap, lr = local.state["mixture"]["alpha"], local.state["v"] - local.y, local.train.lr
        mixed = local.gradient_at(local.y + gap * alpha)
        local.state["v"] -= mixed * (lr * alpha)
        if self.adaptive:
            alpha.sub_(lr * (as_matrix(gap) * as_matrix(mixed)).sum(1)).clamp_(0, 1)
        return g

    def upload(self, local: LocalRun) -> dict[str, Tensors]:
        return {"delta": local.scratch["delta"]}
