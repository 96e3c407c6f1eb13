from pydantic import Field

from fedlab.core import Groups, LocalRun, Property, Strategy, Tensors


class FedDyn(Strategy):
    """Tilt each client's loss, so that all have their minimum where the global loss has.

        local gradient = g + α (s_i + y_i − x),   s_i ← s_i + (y_i − x)
        s ← s + Σ_S n_i (y_i − x) / Σ_N n_i,   Δ = the mean of (y_i − x), plus s

    The paper's gradient variables are −α s_i, and its h is −α s.

    Acar et al. 2021, "Federated Learning Based on Dynamic Regularization".
    """

    unsent = ("s",)
    proximal_setting = "alpha"

    alpha: float = Field(0.01, gt=0)
    """The strength α of the regularizer. Keep α · train.lr below 1."""

    def needs(self) -> dict[str, str]:
        return {Property.EXACT_MEAN: "FedDyn adds up the clients' changes, so an error never fades"}

    def server_variables(self, x: Tensors) -> dict[str, Tensors]:
        return {"s": x.zeros_like()}

    def client_variables(self, y: Tensors) -> dict[str, Tensors]:
        return {"s": y.zeros_like()}

    def gradient(self, g: Tensors, local: LocalRun) -> Tensors:
        return g + self.alpha * (local.state["s"] + local.delta())

    def upload(self, local: LocalRun) -> dict[str, Tensors]:
        delta = local.delta()
        local.state["s"] += delta
        return {"delta": delta}

    def combine(self, mean: Groups, server: Groups, share: float) -> Tensors:
        server["s"] = server["s"] + share * mean["delta"]
        return mean["delta"] + server["s"]
