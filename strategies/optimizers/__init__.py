"""Optimizers. Those written for PyTorch serve on clients and on the server alike."""

from types import ModuleType

from torch import optim


def _classes(module: ModuleType, base: type) -> dict[str, str]:
    return {
        name: f"{module.__name__}:{name}"
        for name, item in vars(module).items()
        if isinstance(item, type) and base in item.__mro__[1:] and not name.startswith("_")
    }


_FOR_BOTH_SIDES = {
    "amsgrad": ".amsgrad:AMSGrad",
    "adamnc": ".amsgrad:AdamNC",
    "adam-uncorrected": ".amsgrad:UncorrectedAdam",
    "jorge": ".jorge:Jorge",
}

NAMES = {
    "server_optimizer": {
        "sgd": ".sgd:SGD",
        "adagrad": ".adaptive:Adagrad",
        "adam": ".adaptive:Adam",
        "yogi": ".adaptive:Yogi",
        **_FOR_BOTH_SIDES,
    },
    "optimizer": {
        **{name.lower(): home for name, home in _classes(optim, optim.Optimizer).items()},
        **_FOR_BOTH_SIDES,
    },
    "schedule": _classes(optim.lr_scheduler, optim.lr_scheduler.LRScheduler),
}
