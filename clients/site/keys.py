"""Keys that clients agree end to end, through a server that only relays.

Each client announces a fresh X25519 key. Two clients derive their key with HKDF from the exchange
of those, and from what proves who they are: pinned identity keys (triple Diffie-Hellman), a
secret that they already share, or both. A server that swaps an announced key lacks that proof,
so its boxes do not open.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedlab.core import InputError, Node, read_bytes, read_text

KEY_BYTES = 32
_NONCE_BYTES = 12
_MAX_FILE_BYTES = 1 << 20


def derive(key: bytes, *purpose: str | int) -> bytes:
    """An independent key for each purpose."""
    return HKDF(SHA256(), KEY_BYTES, None, json.dumps(["fedlab", *purpose]).encode()).derive(key)


def keystream(key: bytes, size: int) -> bytes:
    """Random bytes that are the same on every machine, and unpredictable without the key."""
    return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(size))


def private_seed(node: Node, seed: int, client: int) -> bytes:
    """The root of a client's own secrets. Only a simulation derives it from the run's seed."""
    if node.simulated:
        return derive(seed.to_bytes(8, "little"), "simulated client", client)
    return os.urandom(KEY_BYTES)


def read_secret(path: Path) -> bytes:
    """A secret that the clients exchanged themselves. White space around it does not count."""
    secret = read_bytes(path, _MAX_FILE_BYTES)
    secret = secret.strip() if secret.isascii() else secret
    if len(secret) < KEY_BYTES:
        raise InputError(
            f"{path} holds fewer than {KEY_BYTES} bytes. Make a secret with `openssl rand -hex 32`."
        )
    return secret


@dataclass(frozen=True)
class Credentials:
    """What proves a client to its peers. Simulated clients need none."""

    identity: X25519PrivateKey | None = None
    pinned: Mapping[int, bytes] = field(default_factory=dict)
    shared: bytes = field(default=b"", repr=False)

    @classmethod
    def of_site(cls, config: Mapping[str, Any], clients: int) -> "Credentials":
        """From a real node's `identity-key` and `peers`, its `secret-file`, or both."""
        shared = read_secret(Path(config["secret-file"])) if config.get("secret-file") else b""
        if not (config.get("identity-key") and config.get("peers")):
            if shared:
                return cls(shared=shared)
            raise InputError(
                "this site cannot tell its peers from the server. Set identity-key and peers in "
                "its node config, or secret-file."
            )
        identity = _read_identity(Path(config["identity-key"]))
        pinned = _read_peers(config["peers"])
        if sorted(pinned) != list(range(clients)):
            raise InputError(
                f"the run has clients 0 to {clients - 1}, but {config['peers']} pins "
                f"{sorted(pinned)}. Every site takes part, and each must be pinned."
            )
        if pinned[int(config["partition-id"])] != identity.public_key().public_bytes_raw():
            raise InputError(
                f"{config['peers']} pins another key for this site than {config['identity-key']}."
            )
        return cls(identity, pinned, shared)


class Channel:
    """One client's end of its links to the others. `seed` must be private, and new in each run."""

    def __init__(self, client: int, seed: bytes, credentials: Credentials) -> None:
        self._client, self._seed, self._credentials = client, seed, credentials
        self._fresh = X25519PrivateKey.from_private_bytes(derive(seed, "x25519"))
        self.public_key = self._fresh.public_key().public_bytes_raw()

    def key_with(self, peer: int, announced: bytes) -> bytes:
        """The key that only this client and the peer have."""
        theirs = X25519PublicKey.from_public_bytes(announced)
        parts = [self._fresh.exchange(theirs)]
        if identity := self._credentials.identity:
            pinned = X25519PublicKey.from_public_bytes(self._credentials.pinned[peer])
            proofs = [identity.exchange(theirs), self._fresh.exchange(pinned)]
            parts += proofs if self._client < peer else proofs[::-1]
        ends = sorted([(self._client, self.public_key.hex()), (peer, announced.hex())])
        return derive(b"".join(parts) + self._credentials.shared, "link", *ends[0], *ends[1])

    def seal(self, peer: int, announced: bytes, purpose: str, content: bytes) -> bytes:
        key = derive(self.key_with(peer, announced), purpose, self._client, peer)
        # From the content, so that a replayed round sends the same bytes and no nonce serves two.
        nonce = derive(self._seed + content, "nonce", purpose, peer)[:_NONCE_BYTES]
        return nonce + AESGCM(key).encrypt(nonce, content, None)

    def open(self, peer: int, announced: bytes, purpose: str, box: bytes) -> bytes:
        key = derive(self.key_with(peer, announced), purpose, peer, self._client)
        try:
            return AESGCM(key).decrypt(box[:_NONCE_BYTES], box[_NONCE_BYTES:], None)
        except InvalidTag:
            raise InputError(
                f"client {self._client} cannot verify client {peer}. Their pinned keys or secret "
                f"files differ, or the server altered a message."
            ) from None

    def offer_secret(self, announced: Mapping[int, bytes]) -> dict[int, bytes]:
        """This client's part of a secret for the whole group, in a box for each peer."""
        part = derive(self._seed, "part")
        return {
            peer: self.seal(peer, key, "part", part)
            for peer, key in announced.items()
            if peer != self._client
        }

    def join_secret(self, announced: Mapping[int, bytes], boxes: Mapping[int, bytes]) -> bytes:
        """The group's secret, which is fresh if any one part is."""
        parts = [
            derive(self._seed, "part")
            if peer == self._client
            else self.open(peer, key, "part", boxes[peer])
            for peer, key in sorted(announced.items())
        ]
        return derive(b"".join(parts) + self._credentials.shared, "group")


def _read_identity(path: Path) -> X25519PrivateKey:
    content = read_bytes(path, _MAX_FILE_BYTES)
    try:
        key = load_pem_private_key(content, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, X25519PrivateKey):
        raise InputError(
            f"{path} is no X25519 key in PEM. Make one with `openssl genpkey -algorithm X25519`."
        )
    return key


def _read_peers(path: str) -> dict[int, bytes]:
    text = read_text(Path(path), _MAX_FILE_BYTES)
    try:
        keys = {int(i): bytes.fromhex(peer["public_key"]) for i, peer in json.loads(text).items()}
        for key in keys.values():
            X25519PublicKey.from_public_bytes(key)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(
            f'{path} must be JSON like {{"0": {{"public_key": "<64 hex digits>"}}, "1": ...}}.'
        ) from None
    return keys
