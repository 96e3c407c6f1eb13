"""Private set intersection by Diffie-Hellman, on libsodium's Curve25519.

    blinded = a·H(id)        tag = b·a·H(id) = a·b·H(id)

Each party blinds its ids with a secret, and the other blinds them again. Equal ids get equal tags,
and nobody who lacks a secret can compute the tag of a guessed id (Meadows 1986; Huberman, Franklin
and Hogg 1999). For two parties, each with a secret that is new in each run:

    mine, order = blind(ids, secret)            # send `mine`
    their_tags = reblind(theirs, secret)        # send it back, and receive `my_tags`
    here, there = match(my_tags, their_tags)    # ids[order[here[k]]] is their entry there[k]

Whoever holds both lists of tags learns their sizes, and which entries are common. The parties must
follow the protocol, and must authenticate what they receive: whoever gets a list of their own
blinded again can test guesses.
"""

import hashlib
import unicodedata
from collections.abc import Iterable

import numpy as np
from nacl import bindings as sodium
from nacl.exceptions import CryptoError

POINT_BYTES = 32


def canonical(text: str) -> bytes:
    """An id, however its letter case and its Unicode form are written."""
    return unicodedata.normalize("NFKC", text).casefold().encode()


def blind(ids: Iterable[bytes], secret: bytes) -> tuple[bytes, np.ndarray]:
    """The blinded ids in an order that tells nothing, and the place in `ids` of each."""
    points = [sodium.crypto_scalarmult(secret, _to_point(one)) for one in ids]
    order = sorted(range(len(points)), key=points.__getitem__)
    return b"".join(points[at] for at in order), np.array(order, np.int64)


def reblind(blinded: bytes, secret: bytes) -> bytes:
    """The tags of another party's blinded ids, in their order."""
    try:
        return b"".join(sodium.crypto_scalarmult(secret, one) for one in _points(blinded).tolist())
    except CryptoError:
        raise ValueError("a blinded id is no point of the curve's group") from None


def match(first: bytes, second: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Where each common tag stands in both lists. Both parties find them in the same order."""
    _, here, there = np.intersect1d(_points(first), _points(second), return_indices=True)
    return here, there


def _to_point(name: bytes) -> bytes:
    """One Elligator map reaches only half of the points, so two are added, as in RFC 9380."""
    digest = hashlib.sha512(b"fedlab private set intersection\0" + name).digest()
    halves = map(sodium.crypto_core_ed25519_from_uniform, (digest[:32], digest[32:]))
    return sodium.crypto_sign_ed25519_pk_to_curve25519(sodium.crypto_core_ed25519_add(*halves))


def _points(content: bytes) -> np.ndarray:
    """Raises ValueError unless the length fits, which libsodium would not check."""
    return np.frombuffer(content, f"V{POINT_BYTES}")
