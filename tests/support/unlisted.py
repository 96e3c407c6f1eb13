"""An installed module that a site's site.toml may or may not allow."""

from torch import optim


class Descent(optim.SGD):
    pass


class Decay(optim.lr_scheduler.ConstantLR):
    pass


class Tools:
    class Hidden(optim.SGD):
        pass
