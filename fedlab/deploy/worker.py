"""Runs a site's ClientApp.

Flower's own executor starts a process for each message, which imports PyTorch and reads the data
again. This one stays. It is the site's installed code, not the bundle's, so it is also where the
site's pins are checked and what leaves is logged.
"""

import datetime
import hashlib
import importlib
import json
import os
import shutil
import sys
import traceback
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from . import bundle
from .flower import Task
from .kits import SiteKit

REFUSED, FAILED = 1002, 1001  # as in fedlab.protocol.wire, which must come from the bundle


class NotAgreed(Exception):
    """The site does not agree to run this."""


class Worker:
    def __init__(self, kit: SiteKit, data: Path) -> None:
        self._kit, self._data = kit, data
        self._app: ClientApp | None = None
        self.loaded: str | None = None
        """The hash of the bundle whose code is in this process."""

    def serve(self, task: Task, announced: str) -> Message:
        code = None
        try:
            files = bundle.unpack(task.bundle)
            code = bundle.code_hash(files)
            if hashlib.sha256(task.bundle).hexdigest() != announced:
                raise NotAgreed("the bundle is not the one that the server announced.")
            if (pins := self._kit.settings.code) is not None and code not in pins:
                raise NotAgreed(f"it has not agreed to run this code, whose hash is {code}.")
            if self._app is None:
                self.loaded = announced
                self._app = self._load(files)
            task.context.node_config = self._kit.node_config(self._data)
            reply = self._app(task.message, task.context)
        except NotAgreed as error:
            print(f"Refused a request: {error}", flush=True)
            reply = Message(Error(REFUSED, str(error)), reply_to=task.message)
        except Exception as error:
            traceback.print_exc()
            reason = f"its worker failed with {type(error).__name__}; see the site's own log."
            reply = Message(Error(FAILED, reason), reply_to=task.message)
        self._log(reply, task.context, code)
        return reply

    def _load(self, files: bundle.Files) -> ClientApp:
        folder = self._kit.state / "bundle"
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        # The bundle brings its own fedlab. This module keeps the parts that it already holds.
        for name in [name for name in sys.modules if name.partition(".")[0] == "fedlab"]:
            del sys.modules[name]
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        module, _, name = bundle.client_reference(files).partition(":")
        return getattr(importlib.import_module(module), name)

    def _log(self, reply: Message, context: Context, code: str | None) -> None:
        """Before the reply leaves. If the line cannot be written, it does not."""
        labels: Any = context.state.pop("fedlab.sent", {})
        if reply.has_error():
            kind, size = "error", len((reply.error.reason or "").encode())
        else:
            kind = labels.get("kind", reply.metadata.message_type.rpartition(".")[2])
            size = sum(record.count_bytes() for record in reply.content.values())
        line = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "run": labels.get("run"),
            "round": labels.get("round", 0),
            "kind": kind,
            "bytes": size,
            "code": code,
        }
        with self._kit.sent_log.open("a", encoding="utf-8") as log:
            log.write(json.dumps(line) + "\n")
            log.flush()
            os.fsync(log.fileno())
