"""Exchanges before training, in which clients send means over their training rows."""

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError
from fedlab.base.tensors import Tensors
from fedlab.core.learning import SupervisedExperiment
from fedlab.core.workload import Call, Federation

from .learning import LearningServer

Server = LearningServer[SupervisedExperiment]


def started_at_class_means(server: Server, model: Tensors, federation: Federation) -> Tensors:
    """A module asks for this with a method `start_at(class_means)`."""
    network, means = server.network, Tensors()
    if server.schema.task != "classification":
        raise InputError(f"model.name: '{server.experiment.model.name}' needs classes.")
    if server.experiment.may_tally and not network.kept:
        means = _tally(server, {}, federation)
    if not means:
        federation.note("The class means are not shared, so the model starts without them.")
        return model
    network.load(model)
    network.module.start_at(means["inputs"] / means["rows"].clamp(1e-30)[:, None])  # type: ignore[operator]
    return network.read().only(network.shared)


def cohort_means(server: Server, model: Tensors, federation: Federation) -> dict[str, Tree]:
    """What a penalty adds to the payload of a round."""
    penalty, round = server.experiment.penalty, federation.round
    if not (penalty and penalty.scope == "global" and penalty.acts_in(round)):
        return {}
    if len(server.cohort(round)) == 1 or not server.network.shared:
        return {}
    return {"cohort_means": _tally(server, {"model": model}, federation)}


def _tally(server: Server, payload: Tree, federation: Federation) -> Tensors:
    reply = federation.call(Call("tally", server.cohort(federation.round), payload, quorum=0))
    return reply.mean if reply.weight else Tensors()
