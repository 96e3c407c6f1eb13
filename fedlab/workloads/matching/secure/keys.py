"""Random arrays that everyone with the same key can draw, and nobody else can predict."""

import hmac
import json
import math
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_BLOCK_BYTES = 16
_ZEROS = memoryview(bytes(1 << 18))


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)

    def of(self, *purpose: object) -> "Key":
        """An independent key for each purpose."""
        return Key(hmac.digest(self.secret, json.dumps(purpose).encode(), "sha256"))

    def draw(self, dtype: type[np.unsignedinteger], *shape: int) -> np.ndarray:
        """Uniform integers from AES-CTR. A key gives the same bytes each time, so use it once."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        stream = np.empty(size + _BLOCK_BYTES, np.uint8)  # the cipher asks for a spare block
        cipher = Cipher(algorithms.AES(self.secret), modes.CTR(bytes(_BLOCK_BYTES))).encryptor()
        for start in range(0, size, len(_ZEROS)):
            cipher.update_into(_ZEROS[: size - start], stream[start:].data)
        return stream[:size].view(dtype).reshape(shape)

    def shuffle(self, count: int) -> np.ndarray:
        return np.argsort(self.draw(np.uint64, count), kind="stable")
