"""The steps that give each two parties their known pairs, in one order.

Real sites intersect their keys privately. The lists travel in sealed boxes, so the server can
neither read them nor have a list of its own blinded.
"""

from pathlib import Path

import numpy as np

from fedlab.base import intersection
from fedlab.core import Client, Update, step

from ..site.keys import derive
from .known import known_pairs, read_known
from .party import Party


class KnownSteps(Party):
    @step
    def blind_keys(self, client: Client) -> Update:
        keys, boxes, nodes = self._site_keys(client.id, []), {}, {}
        for peer in self._peers_with_keys(client):
            blinded, order = intersection.blind(keys, self._blinding(client, peer))
            boxes[peer] = self._seal(client, peer, "blinded keys", blinded)
            nodes[peer] = np.array([*keys.values()], np.int64)[order]
        client.state = client.state | {"keyed": nodes}
        return Update(boxes)

    @step
    def reblind_keys(self, client: Client) -> Update:
        boxes, tags = {}, {}
        for peer in self._peers_with_keys(client):
            theirs = self._unseal(client, peer, "blinded keys")
            tags[peer] = intersection.reblind(theirs, self._blinding(client, peer))
            boxes[peer] = self._seal(client, peer, "tags", tags[peer])
        client.state = client.state | {"tags": tags}
        return Update(boxes)

    @step
    def find_known(self, client: Client) -> Update:
        """The server is told how many there are. Outside the secure mode it gets their rows."""
        known = self._from_table(client) if self.node.simulated else self._from_tags(client)
        client.state = client.state | {"known": known, "keyed": None, "tags": None}
        if self._is_secure():
            return Update({peer: len(nodes) for peer, nodes in known.items()})
        rows = np.argsort(self._open(client)[1])
        return Update({peer: rows[nodes] for peer, nodes in known.items()})

    def _from_table(self, client: Client) -> dict[int, np.ndarray]:
        assert self._settings.known
        table = read_known(Path(self._settings.known), self.experiment.labels(), self._rows_of())
        peers = self._peers_with_keys(client)
        return {peer: known_pairs(table, client.id, peer)[:, 0].copy() for peer in peers}

    def _from_tags(self, client: Client) -> dict[int, np.ndarray]:
        known = {}
        for peer in self._peers_with_keys(client):
            own = self._unseal(client, peer, "tags")
            places, _ = intersection.match(own, client.state["tags"][peer])
            known[peer] = client.state["keyed"][peer][places]
        return known

    def _peers_with_keys(self, client: Client) -> list[int]:
        return [peer for peer in self._agreed["known"] if peer != client.id]

    def _blinding(self, client: Client, peer: int) -> bytes:
        return derive(client.state["seed"], "blinding", peer)

    def _seal(self, client: Client, peer: int, purpose: str, content: bytes) -> bytes:
        return self._channel(client).seal(peer, client.payload[peer], purpose, content)

    def _unseal(self, client: Client, peer: int, purpose: str) -> bytes:
        return self._channel(client).open(peer, client.payload[peer], purpose, client.own[peer])
