from pydantic import Field

from fedlab.core import Groups, LocalRun, Property, Strategy, Tensors


class Mime(Strategy):
    """Mimic central SGD with momentum: every local step uses the server's momentum, unchanged.

        c = the cohort's mean of ∇f_i(x) over all rows, from a first exchange
        local gradient = (1 − β) (∇f_i(y_i; batch) − ∇f_i(x; batch) + c) + β m
        m ← (1 − β) c + β m

    Karimireddy et al. 2021, "Breaking the Centralized Barrier for Cross-Device Federated
    Learning".
    """

    momentum: float = Field(0.9, ge=0, lt=1)
    """The server's momentum β."""

    def needs(self) -> dict[str, str]:
        return {Property.SGD: "Mime's local steps are those of SGD"}

    def server_variables(self, x: Tensors) -> dict[str, Tensors]:
        return {"m": x.zeros_like()}

    def upload_before_training(self, local: LocalRun) -> dict[str, Tensors]:
        return {"c": local.full_gradient()}

    def gradient(self, g: Tensors, local: LocalRun) -> Tensors:
        g = g - local.gradient_at(local.x.stacked(len(local.clients))) + local.server["c"]
        return (1 - self.momentum) * g + self.momentum * local.server["m"]

    def combine(self, mean: Groups, server: Groups, share: float) -> Tensors:
        server["m"] = (1 - self.momentum) * server.pop("c") + self.momentum * server["m"]
        return mean["delta"]
