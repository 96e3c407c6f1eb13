"""Strategies: how local training becomes a shared model. Each file holds both halves."""

__all__: list[str] = []

NAMES = {
    "strategy": {
        "fedavg": ".fedavg:FedAvg",
        "fedavgm": ".fedopt:FedAvgM",
        "fedadagrad": ".fedopt:FedAdagrad",
        "fedadam": ".fedopt:FedAdam",
        "fedyogi": ".fedopt:FedYogi",
        "fedprox": ".fedprox:FedProx",
        "fednova": ".fednova:FedNova",
        "scaffold": ".scaffold:Scaffold",
        "feddyn": ".feddyn:FedDyn",
        "moon": ".moon:Moon",
        "ditto": ".ditto:Ditto",
        "fedrep": ".fedrep:FedRep",
        "fedavg-ft": ".fine_tuning:FineTuning",
        "lsgd-pfl": ".lsgd_pfl:PrivateParameters",
        "lsgd-pfl-mixture": ".lsgd_pfl:Mixture",
        "local": ".local:Local",
    },
}
