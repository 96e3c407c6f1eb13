"""A federation's SuperLink: `python -m fedlab.deploy.superlink KIT`."""

import resource
import sys
import threading
import time
from functools import partial
from pathlib import Path

import uvicorn

from .flower.api import SIGNED_PATHS, superlink_app
from .flower.state import State
from .journal import Journal
from .kits import ServerKit
from .launcher import Launcher, spawn_serverapp
from .owner_only import owner_only

_TEND_S = 0.1


def superlink(kit: ServerKit, state: State) -> uvicorn.Server:
    for name, keys in kit.sites().items():  # before it listens, so no site is turned away
        state.register(name, keys.node_pem)
    config = uvicorn.Config(
        owner_only(superlink_app(state), exempt=SIGNED_PATHS),
        *kit.control,
        ssl_certfile=kit.path / "server.crt",
        ssl_keyfile=kit.path / "server.key",
        proxy_headers=False,  # or a caller could name another user's socket as its own
        ws="none",
        access_log=False,
        log_level="warning",
    )
    return uvicorn.Server(config)


def main(kit_path: str) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # two for each site
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold replies
    kit = ServerKit(Path(kit_path))
    state = State(journal := Journal(kit))
    server = superlink(kit, state)
    launcher = Launcher(state, journal, partial(spawn_serverapp, kit))
    # In a thread, uvicorn leaves SIGTERM alone: there is nothing to save, and no poll to wait for.
    (serving := threading.Thread(target=server.run, daemon=True)).start()
    while serving.is_alive():
        if server.started:
            launcher.tend()
        time.sleep(_TEND_S)
    sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
