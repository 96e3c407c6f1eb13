from pydantic import Field

from fedlab.core import Groups, LocalRun, Property, Strategy, Tensors


class QFFL(Strategy):
    """Minimize the mean of F_i^(q+1), so that clients with a high loss count for more.

        Δ = Σ p_i F_i^q Δ_i / Σ p_i h_i,   h_i = F_i^q + q F_i^(q−1) ‖Δ_i‖² / η

    F_i is the global model's loss on the client's rows, and η is train.lr. This is the paper's
    q-FedAvg with L = 1/η. At q = 0 it is FedAvg.

    Li, Sanjabi, Beirami and Smith 2020, "Fair Resource Allocation in Federated Learning".
    """

    q: float = Field(0.1, ge=0)
    """The exponent q. A larger one is fairer, and takes smaller steps."""

    def needs(self) -> dict[str, str]:
        whole = Property.MEAN, Property.PLAIN_WEIGHTS, Property.SAME_ARCHITECTURE
        return dict.fromkeys(whole, "q-FFL divides one mean over the cohort by another")

    def rules_out(self) -> dict[str, str]:
        return {Property.STALE_UPDATES: "q-FFL compares the clients' losses of one model"}

    def begin(self, local: LocalRun) -> None:
        local.scratch["start"] = Tensors(loss=local.full_loss().clamp(min=1e-10))

    def upload(self, local: LocalRun) -> dict[str, Tensors]:
        delta, loss = local.delta(), local.scratch["start"]["loss"]
        h = loss**self.q * (1 + self.q * delta.norms().square() / (loss * local.train.lr))
        return {"delta": delta * loss**self.q, "curvature": Tensors(h=h.float())}

    def combine(self, mean: Groups, server: Groups, share: float) -> Tensors:
        return mean["delta"] / mean["curvature"]["h"].clamp(min=1e-30)
