"""The files of a new project."""

_STRATEGY = '''\
from pydantic import Field

from fedlab.core import Groups, LocalRun, Strategy, Tensors


class Clipped(Strategy):
    """FedAvg in which no client moves any one weight by more than `limit` in a round."""

    limit: float = Field(0.05, gt=0)
    """The largest change to one weight."""

    def upload(self, local: LocalRun) -> dict[str, Tensors]:
        # On the clients. Each tensor has a leading axis with one entry for each of them.
        return {"delta": local.delta().map(lambda change: change.clamp(-self.limit, self.limit))}

    def combine(self, mean: Groups, server: Groups, share: float) -> Tensors:
        # On the server: from the weighted mean of the uploads to the step of the model.
        return mean["delta"]
'''

_EXPERIMENT = """\
# `fedlab list supervised` shows every setting.
workload = "supervised"
seed = 0
rounds = 30

[data]
name = "digits"  # or your own file: path = "rows.csv"

[clients]
count = 20
partition = "dirichlet"

[train]
batch_size = 16

[strategy]
name = "strategy.py:Clipped"
limit = 0.05
"""

_TEST = """\
import pytest

from fedlab.testing import Quadratic, Scripted, check_strategy, simulate
from strategy import Clipped


def test_a_large_change_is_clipped_before_the_mean():
    trace = simulate(Clipped(limit=0.5), [Scripted(0.1), Scripted(100.0)])
    assert trace.w[1] == pytest.approx((0.1 + 0.5) / 2)


def test_it_finds_the_optimum_although_a_client_fails():
    clients = [Quadratic(centre=1.0), Quadratic(centre=3.0), Quadratic(centre=50.0).fails()]
    trace = simulate(Clipped(limit=1.0), clients, "rounds=20")
    assert trace.w[-1] == pytest.approx(2.0, abs=1e-3)


def test_it_keeps_the_contract():
    check_strategy(Clipped)
"""

_PYPROJECT = """\
[project]
name = "$NAME"
version = "0.1.0"
description = "A federated learning study"
requires-python = ">=3.11"
# Flower would download all that stands here for each run. It finds the installed fedlab as it is.
dependencies = []

[tool.flwr.app]
publisher = "local"
fab-include = ["**/*.py", "**/*.toml"]

[tool.flwr.app.components]
serverapp = "fedlab.apps:server"
clientapp = "fedlab.apps:client"

[tool.flwr.app.config]
experiment = "experiment.toml"
set = ""
out = ""
resume = false

[tool.pytest.ini_options]
pythonpath = ["."]
"""

_README = """\
# $NAME

`strategy.py` holds the method, `experiment.toml` the settings, and `test_strategy.py` its tests.

```sh
pytest
fedlab list strategy.py:Clipped
fedlab run experiment.toml
fedlab run experiment.toml strategy.name=fedavg
```

The same experiment under Flower's own runtime, with its telemetry off:

```sh
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 RAY_USAGE_STATS_ENABLED=0
flwr run . --stream --run-config "out='$PWD/runs/flower'"
```

Flower packs only the `.py` and `.toml` files, so give it absolute paths to data.
"""

FILES = {
    "strategy.py": _STRATEGY,
    "experiment.toml": _EXPERIMENT,
    "test_strategy.py": _TEST,
    "pyproject.toml": _PYPROJECT,
    "README.md": _README,
    ".gitignore": "runs/\n.venv/\n__pycache__/\n",
}
