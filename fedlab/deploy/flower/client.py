"""What the clients of a SuperLink have in common."""

import ssl
from pathlib import Path
from typing import Any, Self

import httpx

from ..kits import Address

Unreachable = httpx.TransportError
Refused = httpx.HTTPStatusError


class Client:
    _client: Any

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()


def connect(client: Any, address: Address, authority: Path, *interceptors: Any) -> Any:
    trusted = ssl.create_default_context(cafile=authority)
    return client(f"https://{address}", verify=trusted, interceptors=interceptors)


def is_outage(error: Unreachable | Refused) -> bool:
    """Whether the network or the SuperLink is down, so that the same call may work later."""
    return not isinstance(error, Refused) or error.response.status_code in (502, 503, 504)
