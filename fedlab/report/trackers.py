"""Observers that pass a run's metrics on: to TensorBoard, MLflow or W&B, or to a function."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from fedlab.base.errors import InputError
from fedlab.protocol.run_folder import RunFolder
from fedlab.protocol.updates import Metrics
from fedlab.protocol.workload import Experiment
from fedlab.server.job import Observer

from .mlflow_tracker import MLflow
from .wandb_tracker import WeightsAndBiases

_SERVICES: dict[str | None, type[Observer]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}


def trackers_of(experiment: Experiment) -> list[Observer]:
    """Refuses a tracker whose package is missing."""
    found: list[Observer] = [TensorBoard()] if experiment.tensorboard else []
    service = _SERVICES.get(experiment.tracker)
    return [*found, service()] if service else found


class TensorBoard(Observer):
    def __init__(self) -> None:
        if find_spec("tensorboard") is None:
            raise InputError("tensorboard = true needs a package: pip install tensorboard")

    def on_start(self, experiment: Experiment, folder: Path, round: int, rounds: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Written afresh, so that the rounds that a resumed run replays appear once.
        for stale in (folder / "tensorboard").glob("events.out.tfevents.*"):
            stale.unlink()
        self._writer = SummaryWriter(str(folder / "tensorboard"), flush_secs=5)
        for line in RunFolder(folder).read_metrics():
            self.on_round(line)

    def on_round(self, line: Metrics) -> None:
        for name, value in line.items():
            if name != "round":
                self._writer.add_scalar(name, value, line["round"])

    def on_end(self, folder: Path) -> None:
        self._writer.close()


class Callback(Observer):
    def __init__(self, function: Callable[[Metrics], object]) -> None:
        if not callable(function):
            raise InputError("callback must be a function that takes one round's metrics.")
        self._function = function

    def on_round(self, line: Metrics) -> None:
        try:
            self._function(dict(line))
        except Exception as error:  # a tracker that is down must not end the run
            warnings.warn(f"the callback failed: {error!r}", RuntimeWarning, stacklevel=1)
