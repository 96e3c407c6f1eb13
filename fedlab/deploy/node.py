"""Fetches a site's messages for its worker: `python -m fedlab.deploy.node KIT DATA PORT`."""

import importlib
import json
import os
import sys
import time
from pathlib import Path

from .flower import Runtime, Unreachable
from .kits import LOOPBACK, Address, SiteKit
from .worker import Worker

_CLAIM_VARIABLE = "FEDLAB_CLAIM"
_BUSY_POLL_S, _IDLE_POLL_S, _BUSY_S = 0.15, 1.0, 60.0


def main(kit_path: str, data: str, port: str) -> None:
    importlib.import_module("torch")  # now, while nobody waits for it
    kit = SiteKit(Path(kit_path))
    worker, local = Worker(kit, Path(data)), kit.state / "local"
    address, secret = Address(LOOPBACK, int(port)), (local / "secret").read_bytes()
    claim, busy_until = json.loads(os.environ.pop(_CLAIM_VARIABLE, "null")), 0.0
    with Runtime(address, local / "ca.crt", secret) as runtime:
        while True:
            try:
                claim = claim or runtime.claim()
            except Unreachable:  # the SuperNode is still starting
                claim = None
            if claim is None:
                time.sleep(_BUSY_POLL_S if time.monotonic() < busy_until else _IDLE_POLL_S)
                continue
            token, announced = claim
            if worker.loaded not in (None, announced):  # Python cannot unload code
                os.environ[_CLAIM_VARIABLE] = json.dumps(claim)
                os.execv(sys.executable, sys.orig_argv)
            with runtime.task(token) as task:
                task.reply = worker.serve(task, announced)
            claim, busy_until = None, time.monotonic() + _BUSY_S


if __name__ == "__main__":
    main(*sys.argv[1:])
