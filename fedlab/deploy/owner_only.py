"""Closes the control port to the other users of the server's machine.

Flower's operator calls have no login, and `flwr run` can send no secret. But the port is on
loopback, so the kernel knows whose socket is at the other end.
"""

import os
import socket
import sys
from pathlib import Path

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_ESTABLISHED = "01"  # a socket that its owner has closed is listed as root's

Endpoint = tuple[str, int]


def owner_only(app: ASGIApp, exempt: tuple[str, ...]) -> ASGIApp:
    """Only this process's user and root get through, except to paths that begin as `exempt`."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"].startswith(exempt)
        if is_open or user_of(scope["client"], scope["server"]) in (0, os.geteuid()):
            await app(scope, receive, send)
        else:
            refusal = {"detail": "Only the user who runs this server may control it."}
            await JSONResponse(refusal, 403)(scope, receive, send)

    return guarded


def user_of(client: Endpoint, server: Endpoint) -> int | None:
    """Who holds the client's end of this connection on loopback."""
    wanted = [_as_listed(client), _as_listed(server), _ESTABLISHED]
    with Path("/proc/net/tcp").open(encoding="ascii") as table:
        return next((int(row[7]) for row in map(str.split, table) if row[1:4] == wanted), None)


def _as_listed(endpoint: Endpoint) -> str:
    host, port = endpoint
    return f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
