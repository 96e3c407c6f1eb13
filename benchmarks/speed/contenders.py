"""Each way to run an experiment, as a function to its speed and its final weights."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from turns import Command, take_turns
from work import Outcome, Work

import fedlab
from fedlab.core import Experiment
from fedlab.protocol.config import to_toml

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
sys.path.append(str(ROOT / "tests/support"))

from processes import call, quiet_environment  # noqa: E402


def in_turns(experiment: Experiment, work: Work | None, *names: str, wall: bool) -> list[Outcome]:
    """The contenders of these names, each from its script with_NAME.py."""
    with tempfile.TemporaryDirectory() as folder:
        stored = Path(folder, "work.pt")
        if work:
            work.save(stored)
        commands: list[Command] = []
        for name in names:
            python = _second_python() if name in ("pfl", "opacus") else sys.executable
            source = experiment_file(experiment, folder) if name == "fedlab" else stored
            commands.append([python, HERE / f"with_{name}.py", source])
        return take_turns(commands, wall)


def whole_run(experiment: Experiment, **engine: Any) -> Outcome:
    """fedlab by its own clock, which counts evaluation and checkpoints too."""
    with tempfile.TemporaryDirectory() as folder:
        source = experiment_file(experiment, folder)
        return _outcome(fedlab.run(source, out=folder, quiet=True, **engine))


def with_flwr_run(experiment: Experiment) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        config = f'experiment="{experiment_file(experiment, folder)}" out="{folder}"'
        _flwr_run(ROOT, config, 2, Path(folder, "model.safetensors"))
        return _outcome(fedlab.load(folder))


def with_stock_flower(work: Work) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        app = shutil.copytree(HERE / "stock-flower", folder / "app")
        for module in ("loop", "networks", "turns", "work"):
            shutil.copy(HERE / f"{module}.py", app)
        work.save(folder / "work.pt")
        out = folder / "out.pt"
        _flwr_run(app, f'work="{folder}/work.pt" out="{out}"', work.clients, out)
        return Outcome.load(out)


def experiment_file(experiment: Experiment, folder: str | Path) -> Path:
    (path := Path(folder, "experiment.toml")).write_text(to_toml(experiment))
    return path


def _second_python() -> Path:
    python = Path(os.environ.get("PFL_VENV", ROOT / ".venv-pfl"), "bin/python")
    if not python.exists():
        sys.exit(f"pfl and Opacus need {python}. `make bench` installs it, or set PFL_VENV.")
    return python


def _outcome(results: fedlab.Results) -> Outcome:
    speed = results.summary["client_updates"] / results.summary["timing"]["rounds_s"]
    return Outcome([speed], results.state_dict())


def _flwr_run(app: Path, config: str, nodes: int, result: Path) -> None:
    federation = f"num-supernodes={nodes} client-resources-num-cpus=1 init-args-num-cpus=2"
    command = "flwr", "run", app, "--stream", "--run-config", config, "--federation-config"
    with quiet_environment(result.parent / "home") as environment:
        done = call(*command, federation, cwd=result.parent, env=environment, timeout=1800)
    if done.returncode or not result.exists():  # a failed run exits with 0 too
        sys.exit(done.stdout[-3000:] + done.stderr[-3000:])
