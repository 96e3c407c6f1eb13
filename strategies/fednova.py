from fedlab.core import Groups, LocalRun, Property, Strategy, Tensors


class FedNova(Strategy):
    """Normalize by the local work, so that clients that take more steps do not pull harder.

        Δ = τ Σ p_i (y_i − x) / a_i,   τ = Σ p_i a_i,   p_i = n_i / Σ n

    a_i is the total weight of the gradients in y_i − x: the step count K_i under plain SGD,
    and (K_i − ρ (1 − ρ^K_i) / (1 − ρ)) / (1 − ρ) under momentum ρ.

    Wang et al. 2020, "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
    Optimization".
    """

    linear = True

    def needs(self) -> dict[str, str]:
        return {Property.SGD: "FedNova's normalization is defined for SGD"}

    def upload(self, local: LocalRun) -> dict[str, Tensors]:
        k, rho = local.steps, local.train.momentum
        a = (k - rho * (1 - rho**k) / (1 - rho)) / (1 - rho)
        return {"delta": local.delta() / a, "work": Tensors(a=a)}

    def combine(self, mean: Groups, server: Groups, share: float) -> Tensors:
        return mean["delta"] * mean["work"]["a"]
