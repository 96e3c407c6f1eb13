from collections.abc import Sequence

from fedlab.core import Strategy


class FedBN(Strategy):
    """FedAvg, except that each client keeps its own BatchNorm layers.

    Their scales, shifts and statistics never travel. A layer counts if it has a `running_mean`.
    To keep other normalization layers, name them in the `private` of `lsgd-pfl`.

    Li, Jiang, Zhang, Kamp and Dou 2021, "FedBN: Federated Learning on Non-IID Features via Local
    Batch Normalization".
    """

    def keeps(self, name: str, names: Sequence[str]) -> bool:
        layer, dot, _ = name.rpartition(".")
        return f"{layer}{dot}running_mean" in names

    def check(self, names: Sequence[str]) -> list[str]:
        if any(self.keeps(name, names) for name in names):
            return []
        return ["Warning: the model has no BatchNorm layer, so fedbn is the same as fedavg."]
