"""`tracker = "wandb"`."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from fedlab.protocol.updates import Metrics

from .tracked_run import TrackedRun


class WeightsAndBiases(TrackedRun):
    module, distribution = "wandb", "wandb"

    def open(self, known: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        id = known["id"] if re.fullmatch(r"\w+", known.get("id", "")) else secrets.token_hex(8)
        self.remember(id=id)
        # An offline run cannot be resumed. It is written afresh, from metrics.jsonl.
        for stale in self.folder.glob(f"wandb/offline-run-*-{id}"):
            shutil.rmtree(stale)
        self._run = wandb.init(
            id=id,
            resume="allow",
            reinit="create_new",  # beside a run that the user's own script has open
            dir=self.folder,
            name=self.folder.name,
            project=os.environ.get("WANDB_PROJECT", "fedlab"),
            group=os.environ.get("WANDB_RUN_GROUP", self.folder.parent.name),
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        self._next = self._run.step

    def send(self, lines: Sequence[Metrics]) -> None:
        for line in lines:
            if (round := int(line["round"])) >= self._next:
                self._run.log(dict(line), step=round, commit=True)
                self._next = round + 1

    def close(self, summary: Mapping[str, Any]) -> None:
        try:
            self._run.summary.update(summary["metrics"])
        finally:
            self._run.finish(exit_code=int(summary["status"] != "finished"))
