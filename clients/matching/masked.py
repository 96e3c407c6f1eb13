"""The steps of the modes `refined` and `features`, in which the server sees distances."""

import numpy as np
from scipy.special import ndtri

from fedlab.base.compiled import blas_threads
from fedlab.core import Client, InputError, Update, step
from fedlab.workloads.matching.search import unit

from ..site.keys import derive, keystream
from .attributes import encode
from .features import propagate, sketch, whitened_orbits
from .party import Party


def normal(key: bytes, rows: int, columns: int) -> np.ndarray:
    """Unlike NumPy's generators, the same on every machine and version, and not predictable."""
    draws = np.frombuffer(keystream(key, 4 * rows * columns), "<u4")
    return ndtri((draws + 0.5) / 2**32).reshape(rows, columns)


def mask(secret: bytes, width: int) -> np.ndarray:
    """K, a uniformly random orthogonal matrix."""
    q, r = np.linalg.qr(normal(derive(secret, "mask"), width, width))
    return q * np.sign(np.diag(r))


class MaskedSteps(Party):
    @step
    def features(self, client: Client) -> Update:
        self._require_mode(secure=False)
        secret = self._channel(client).join_secret(self._announced(client), client.own)
        client.state = client.state | {"secret": secret, "memory": {}}
        graph, order = self._open(client)
        with blas_threads(self.experiment.threads):
            orbits, attributes = self._orbits(client), encode(graph, self._agreed["numeric"])
            if self._settings.whitening == "own":
                white = unit(whitened_orbits(graph.adjacency, orbits))
                h = white * white.shape[1] ** 0.5  # a variance of about 1 in each column
                if attributes.size:
                    h = np.hstack([h, propagate(graph.adjacency, attributes)])
            else:
                h = propagate(graph.adjacency, np.hstack([np.log1p(orbits), attributes]))
            return Update({"features": h[order] @ mask(secret, h.shape[1])})

    @step
    def propose(self, client: Client) -> Update:
        """A step of the trust region, for the metric that this party shares with each peer."""
        proposals, memory = {}, dict(client.state["memory"])
        with blas_threads(self.experiment.threads):
            for peer, report in client.own.items():
                proposal = self.experiment.trust_region.propose(report, memory.get(peer))
                proposals[peer], memory[peer] = proposal
        client.state = client.state | {"memory": memory}
        return Update(proposals)

    @step
    def refine(self, client: Client) -> Update:
        """A sketch for each peer. An anchor's id is its place in the list of rows."""
        self._require_mode(secure=False)
        if self._settings.mode == "features":
            raise InputError("the server asked for a sketch, but the mode is `features`.")
        (graph, order), sketches = self._open(client), {}
        for peer, rows in client.own.items():
            if len(np.unique(order[rows])) < max(len(rows), self._min_anchors):
                raise InputError(
                    f"client {client.id} refuses to sketch fewer than {self._min_anchors} "
                    f"anchors, or one twice: that would show their neighbours."
                )
            pair = sorted((client.id, peer))
            key = derive(client.state["secret"], "codes", client.round, *pair)
            if repeat := client.payload:
                key = derive(key, "repeat", repeat)
            codes = normal(key, len(rows), self._settings.sketch_width)
            sketches[peer] = sketch(graph.adjacency, order[rows], codes)[order]
        return Update(sketches)
