"""The model of a finished run, global or one client's own."""

from contextlib import closing
from functools import cached_property

from fedlab.clients.store import DiskStore
from fedlab.core import InputError, LearningExperiment, Schema
from fedlab.core.model import Network
from fedlab.protocol import checkpoint
from fedlab.protocol.run_folder import RunFolder


class TrainedModel:
    def __init__(self, run: RunFolder, experiment: LearningExperiment) -> None:
        if run.read_summary().get("status") != "finished":
            raise InputError(f"the run in {run.path} is not finished. Run `fedlab resume` first.")
        self._run, self._shared = run, run.read_model()
        self.schema = Schema.load(run.path)
        self.network = Network(experiment.model, self.schema, experiment.strategy, experiment.seed)
        self.network.module.eval()

    def load(self, client: int | None) -> None:
        """Put into `network` the global model, or the one that this client uses."""
        personal = {}
        if self.network.kept and client is not None and client in self._versions:
            with closing(DiskStore(self._run.checkpoints)) as store:
                personal = store.get(client, self._versions[client])["model"]
        self.network.load(self._shared | personal)

    @cached_property
    def _versions(self) -> dict[int, int]:
        folder = self._run.checkpoints
        if self._run.read_summary().get("engine") == "sites":
            raise InputError("the personal models of this run stay at its sites.")
        _, last = next(checkpoint.load_all(folder), (None, None))
        if last is None:
            raise InputError(f"personal models are kept in {folder}, which is missing or damaged.")
        return last.versions
