"""Each way to run an experiment, as a function to its speed and its final test accuracy."""

import copy
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from work import Outcome, Work

import fedlab
from fedlab.core import Node, Task, agree_on_schema, seeded_torch
from fedlab.protocol.config import to_toml

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
sys.path.append(str(ROOT / "tests/support"))

from processes import call, quiet_environment  # noqa: E402


class BorrowedWork(Work):
    """For the plain loop, with a built-in module that is no stack of PyTorch's own layers."""

    module: nn.Module
    task: Task

    def network(self) -> nn.Module:
        return copy.deepcopy(self.module)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.task.loss(outputs, targets).mean()

    def hits(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.task.metrics(outputs, targets)["accuracy"]


def work_of(experiment: Any) -> Work:
    """The very rows that fedlab's clients hold, and its initial weights."""
    everyone = range(experiment.clients.count)
    data = experiment.data.open(experiment.clients, experiment.seed, Node({}, simulated=True))
    data.prepare(schema := agree_on_schema([data.census(everyone)]))
    with seeded_torch(experiment.seed, "model"):
        module = experiment.model.build(schema.shape, len(schema.outputs))
    pools = data.train(everyone), data.test(data.testers(everyone))
    train, test = (pool.rows.take(torch.from_numpy(pool.row_numbers())) for pool in pools)
    work = (Work if experiment.model.name in ("linear", "mlp", "cnn") else BorrowedWork)(
        train.inputs,
        train.targets,
        torch.from_numpy(np.append(0, pools[0].sizes.cumsum())),
        test.inputs,
        test.targets,
        experiment.model.name,
        getattr(experiment.model, "hidden", []),
        experiment.clients.per_round,
        experiment.train.batch_size,
        experiment.train.lr,
        [*module.state_dict().values()],
    )
    if isinstance(work, BorrowedWork):
        work.module, work.task = module, experiment.task_for(schema)
    return work


def with_fedlab(experiment: Any, **engine: Any) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        return _outcome(fedlab.run(_file(experiment, folder), out=folder, quiet=True, **engine))


def peak_memory_mb(experiment: Any) -> float:
    script = (
        "import sys, fedlab; fedlab.run(sys.argv[1], out=sys.argv[2], quiet=True); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    with tempfile.TemporaryDirectory() as folder:
        done = call(sys.executable, "-c", script, _file(experiment, folder), folder, check=True)
        return int(done.stdout) * 1024 / 1e6


def with_flwr_run(experiment: Any) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        _flwr_run(ROOT, f'experiment="{_file(experiment, folder)}" out="{folder}"', 2, Path(folder))
        return _outcome(fedlab.load(folder))


def with_stock_flower(work: Work, rounds: int) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        app = shutil.copytree(HERE / "stock-flower", folder / "app")
        shutil.copy(HERE / "work.py", app)
        work.save(folder / "work.pt")
        config = f'work="{folder}/work.pt" rounds={rounds} out="{folder}/out.json"'
        _flwr_run(app, config, work.clients, folder)
        return Outcome.load(folder / "out.json")


def with_pfl(work: Work, rounds: int) -> Outcome:
    environment = Path(os.environ.get("PFL_VENV", ROOT / ".venv-pfl"))
    with tempfile.TemporaryDirectory() as folder:
        work.save(source := Path(folder, "work.pt"))
        command = [environment / "bin/python", HERE / "with_pfl.py", source, str(rounds)]
        subprocess.run(
            [*command, out := Path(folder, "out.json")], check=True, stdout=subprocess.DEVNULL
        )
        return Outcome.load(out)


def _file(experiment: Any, folder: str) -> Path:
    (path := Path(folder, "experiment.toml")).write_text(to_toml(experiment))
    return path


def _outcome(results: fedlab.Results) -> Outcome:
    speed = results.summary["client_updates"] / results.summary["timing"]["rounds_s"]
    return Outcome(speed, results.metrics["test_accuracy"])


def _flwr_run(app: Path, config: str, nodes: int, folder: Path) -> None:
    federation = f"num-supernodes={nodes} client-resources-num-cpus=1 init-args-num-cpus=2"
    command = "flwr", "run", app, "--stream", "--run-config", config, "--federation-config"
    with quiet_environment(folder / "home") as environment:
        done = call(*command, federation, cwd=folder, env=environment, timeout=1800)
    if done.returncode or not any(folder.glob("*.json")):  # a failed run exits with 0 too
        sys.exit(done.stdout[-3000:] + done.stderr[-3000:])
