"""The model of a finished run, global or one client's own."""

from contextlib import closing
from functools import cached_property

from fedlab.base.errors import reading
from fedlab.clients.store import DiskStore
from fedlab.clients.training.best_round import state_in
from fedlab.core import InputError, LearningExperiment, Schema
from fedlab.core.model import Network
from fedlab.data.schema import SCHEMA_FILE
from fedlab.protocol import checkpoint
from fedlab.protocol.engine import LostState
from fedlab.protocol.run_folder import RunFolder
from fedlab.protocol.updates import shapes_of


class TrainedModel:
    def __init__(self, run: RunFolder, experiment: LearningExperiment) -> None:
        if run.read_summary().get("diverged"):
            raise InputError(f"the run in {run.path} diverged. Start a new one with a lower rate.")
        if run.read_summary().get("status") != "finished":
            raise InputError(f"the run in {run.path} is not finished. Run `fedlab resume` first.")
        self._run, self._shared = run, run.read_model()
        with reading(run.path / SCHEMA_FILE):
            self.schema = Schema.load(run.path)
        self.network = Network(experiment.model, self.schema, experiment.strategy, experiment.seed)
        self.network.module.eval()
        expected, found = shapes_of(self.network.initial), shapes_of(self._shared)
        if any(found.get(name) != expected[name] for name in self.network.shared):
            raise InputError(
                f"{run.model} does not fit the model that config.toml and {SCHEMA_FILE} describe. "
                "One of the three was changed. Restore it."
            )

    def load(self, client: int | None) -> None:
        """Put into `network` the global model, or the one that this client uses."""
        personal = {}
        if self.network.kept and client is not None and client in self._versions:
            with closing(DiskStore(self._run.checkpoints)) as store:
                try:
                    state = store.get(client, self._versions[client])
                except LostState as error:
                    raise InputError(f"{store.path}: {error}. `fedlab resume` mends it.") from None
            if best := self._run.read_summary()["metrics"].get("best_round"):
                state = state_in(best, state)
            personal = state.get("model", {})
        self.network.load(self._shared | personal)

    @cached_property
    def _versions(self) -> dict[int, int]:
        folder = self._run.checkpoints
        if self._run.read_summary().get("engine") == "sites":
            raise InputError("the personal models of this run stay at its sites.")
        _, last = next(checkpoint.load_all(folder), (None, None))
        if last is None or last.round != self._run.read_summary()["rounds"]:
            raise InputError(f"personal models are kept in {folder}, which is missing or damaged.")
        return last.versions
