"""The server's half of a private join. It relays sealed lists, and compares their tags."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from fedlab.base.intersection import match
from fedlab.core import Call, Federation, RunError, Tree


def private_join(
    federation: Federation, step: str, public_keys: Mapping[int, bytes], hub: int
) -> dict[int, np.ndarray]:
    """For each party, where the rows that all parties have stand in its `PrivateJoin.order`.

    It takes two exchanges. The server learns no id, but it does learn which of the hub's places
    each other party shares.
    """
    others = [party for party in sorted(public_keys) if party != hub]
    peers = {party: [hub] for party in others} | {hub: others}

    def ask(stage: str, each: Mapping[int, Tree]) -> dict[int, Tree]:
        call = Call(step, [*each], stage, each, gather=True, quorum=0, read_only=True)
        reply = federation.call(call)
        if reply.dropped:
            party, reason = min(reply.dropped.items())
            raise RunError(f"the join needs every party, but party {party} dropped out: {reason}")
        return {party: update.values for party, update in reply.each.items()}

    boxes = ask("blind", {k: {p: public_keys[p] for p in own} for k, own in peers.items()})
    try:
        relayed = {k: {p: [public_keys[p], boxes[p][k]] for p in own} for k, own in peers.items()}
        tags = ask("reblind", relayed)
        pairs = {party: match(tags[party][hub], tags[hub][party]) for party in others}
    except (ValueError, LookupError, TypeError) as error:
        raise RunError(f"the join failed on a malformed answer ({error}).") from error
    common = np.sort(reduce(np.intersect1d, (at_hub for at_hub, _ in pairs.values())))
    places = {hub: common}
    for party, (at_hub, own) in pairs.items():
        places[party] = own[np.intersect1d(common, at_hub, return_indices=True)[2]]
    return dict(sorted(places.items()))
