"""Under early stopping, a client with a model of its own also keeps that of the best round.

The best round only ever moves to the round just played. So a client needs one earlier state: the
one that it had then, which it sets aside when it next trains.
"""

from fedlab.core import Tree


def state_in(round: int, state: Tree) -> Tree:
    """What the client's model and variables were after this round, which is the best so far."""
    if not state or state.get("trained_in", 0) <= round:
        return state
    return state["best"]


def remembered(state: Tree, round: int, best_round: int) -> dict[str, Tree]:
    """What to add to the state that training in this round makes of `state`."""
    best = state_in(best_round, state) or {}
    return {"trained_in": round, "best": {k: best[k] for k in ("model", "strategy") if k in best}}
