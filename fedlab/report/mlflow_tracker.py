"""`tracker = "mlflow"`."""

import fcntl
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedlab.protocol.updates import Metrics

from .tracked_run import TrackedRun

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # by default it waits minutes for a server that is down
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_SQLITE = "sqlite:///"


class MLflow(TrackedRun):
    module, distribution = "mlflow", "mlflow-skinny"

    def open(self, known: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        import mlflow

        store, local = mlflow.get_tracking_uri(), ""
        if not mlflow.is_tracking_uri_set():
            # The default store is in the current folder, and `resume` may start in another.
            earlier = known.get("store", "")
            store = local = _SQLITE + str(
                Path(earlier if Path(earlier).is_file() else "mlflow.db").resolve()
            )
        with _one_at_a_time():
            self._client = mlflow.MlflowClient(store)
            run = self._find(known.get("id")) or self._create()
        self._id = run.info.run_id
        self.remember(id=self._id, store=local.removeprefix(_SQLITE))
        self._client.update_run(self._id, status="RUNNING")
        self._send_settings(settings, run.data.params)
        self._sent = {
            name: {point.step for point in self._client.get_metric_history(self._id, name)}
            for name in run.data.metrics
        }

    def send(self, lines: Sequence[Metrics]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        points = [
            Metric(key, value, now, int(line["round"]))
            for line in lines
            for name, value in line.items()
            if name != "round" and line["round"] not in self._sent.get(key := _key(name), ())
        ]
        if points:
            self._client.log_batch(self._id, metrics=points, synchronous=True)
        for point in points:
            self._sent.setdefault(point.key, set()).add(point.step)

    def close(self, summary: Mapping[str, Any]) -> None:
        self._client.set_terminated(self._id, _STATUS[summary["status"]])

    def _find(self, id: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(id) if id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _create(self) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fedlab")
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        tags = {"folder": str(self.folder), "group": self.folder.parent.name}
        return self._client.create_run(experiment, tags=tags, run_name=self.folder.name)

    def _send_settings(self, settings: Mapping[str, Any], stored: Mapping[str, str]) -> None:
        """A parameter cannot change, so what `resume` has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        texts = {
            _key(key): (value if isinstance(value, str) else json.dumps(value, default=str))[:6000]
            for key, value in settings.items()
        }
        new = [Param(key, text) for key, text in texts.items() if key not in stored]
        changed = [RunTag(f"resumed.{k}", t) for k, t in texts.items() if stored.get(k, t) != t]
        if new or changed:
            self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)


def _key(name: str) -> str:
    """MLflow refuses most signs in a name. Their codes keep different names apart."""
    return re.sub(r"[^\w .-]", lambda sign: f"_{ord(sign[0]):x}_", name)[:240]


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """The parallel runs of a sweep would all create the store's tables, and the experiment."""
    path = Path(tempfile.gettempdir()) / f"fedlab-mlflow-{os.getuid()}.lock"
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
