"""A party's half of a private join: a private set intersection of one party with each other."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from fedlab.base.intersection import blind, reblind
from fedlab.core import Experiment, Node, Tree
from fedlab.protocol.run_folder import write_atomically

from .keys import KEY_BYTES, Channel, Credentials, derive, private_seed

_SEED_FILE, _PURPOSE = "join.key", "blinded ids"


class PrivateJoin:
    """A party's end of `fedlab.server.private_join`, for ids that differ from each other.

    Its description carries `public_key`, and a step returns `answer(client.payload, client.own)`.
    The server then names rows by their place in `order`, which holds places in `ids`.
    """

    def __init__(
        self, ids: Sequence[bytes], party: int, experiment: Experiment, node: Node
    ) -> None:
        seed, credentials = _seed(node, experiment.seed, party), Credentials()
        if not node.simulated:
            credentials = Credentials.of_site(node.config, experiment.population)
        self._ids, self._secret = ids, derive(seed, "blinding")
        self._channel = Channel(party, derive(seed, "channel"), credentials)
        self.public_key = self._channel.public_key

    @property
    def order(self) -> np.ndarray:
        return self._blinded[1]

    def answer(self, stage: str, peers: Mapping[int, Tree]) -> dict[int, bytes]:
        """Lists travel in boxes that only a peer can make, or the server could slip in guesses."""
        channel = self._channel
        if stage == "blind":
            return {p: channel.seal(p, key, _PURPOSE, self._blinded[0]) for p, key in peers.items()}
        lists = {p: channel.open(p, key, _PURPOSE, box) for p, (key, box) in peers.items()}
        return {peer: reblind(theirs, self._secret) for peer, theirs in lists.items()}

    @cached_property
    def _blinded(self) -> tuple[bytes, np.ndarray]:
        return blind(self._ids, self._secret)


def _seed(node: Node, seed: int, party: int) -> bytes:
    """A site keeps its own for the run, so that a resumed run finds the rows in the same order."""
    if node.folder is None or node.simulated:
        return derive(private_seed(node, seed, party), "join")
    if not (path := node.folder / _SEED_FILE).exists():
        write_atomically(path, os.urandom(KEY_BYTES))
    return path.read_bytes()
