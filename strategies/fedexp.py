import torch
from pydantic import Field

from fedlab.core import Groups, LocalRun, Property, Strategy, Tensors

from .vectors import as_vector


class FedExP(Strategy):
    """Step further than the mean, the more the clients' changes disagree.

        Δ = η Δ̄,   η = max(1, the mean of ‖Δ_i‖² / (2 (‖Δ̄‖² + ε))),   Δ̄ = the mean of Δ_i

    It logs η as `server_step`. The paper scores the mean of the last two models; this the last.

    Jhunjhunwala, Wang and Joshi 2023, "FedExP: Speeding Up Federated Averaging via Extrapolation".
    """

    unsent = ("step",)

    epsilon: float = Field(0.001, gt=0)
    """The ε that bounds the step. The larger it is, the nearer this comes to FedAvg."""

    def needs(self) -> dict[str, str]:
        exact = Property.EXACT_MEAN, Property.SAME_ARCHITECTURE
        return dict.fromkeys(exact, "FedExP compares the mean's length with the clients' lengths")

    def server_variables(self, x: Tensors) -> dict[str, Tensors]:
        return {"step": Tensors(size=torch.ones(()))}

    def upload(self, local: LocalRun) -> dict[str, Tensors]:
        delta = local.delta()
        return {"delta": delta, "length": Tensors(squared=delta.norms().square().float())}

    def combine(self, mean: Groups, server: Groups, share: float) -> Tensors:
        agreed = as_vector(mean["delta"]).square().sum() + self.epsilon
        server["step"] = Tensors(size=(mean["length"]["squared"] / (2 * agreed)).clamp(min=1))
        return mean["delta"] * server["step"]["size"]

    def metrics_to_log(self, server: Groups) -> dict[str, float]:
        return {"server_step": float(server["step"]["size"])}
