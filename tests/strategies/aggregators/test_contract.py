"""What every registered aggregator must do, and that the suite catches one that does not."""

from types import SimpleNamespace

import pytest
import torch
from contracts import BRIEF, check_runs, example, names
from kit import SMALL

from fedlab.core import Aggregator, Scene, Tensors, Turn, Uploads, seeded_torch

PROBLEM = SMALL | {"clients": {"count": 7}, "data": SMALL["data"] | {"features": 16}}
EXAMPLES = {"meta-stackelberg": {"adapt_every": 1}}
"""Settings that an aggregator needs, or with which it is quick and uses all of its state."""
NOISELESS = {"flame": {"noise": 0.0}, "fedsku": {"detector": {"name": "flame", "noise": 0.0}}}
"""Settings under which it adds no noise of its own."""
RESCALES = {"fltrust", "meta-stackelberg"}
"""These choose the length of their result, so that identical uploads fix only its direction."""
NAMES = names("aggregator")


def rule_of(name):
    """From a matrix with a row for each client, and their weights, to the aggregate's vector."""
    table = {"name": name} | NOISELESS.get(name, {})
    experiment, server = example((PROBLEM, {"aggregator": table}))
    aggregator, scene = experiment.aggregator, Scene(experiment, server.schema, server.network)
    like, first = scene.like, aggregator.server_variables(scene)
    federation = SimpleNamespace(round=1, simulated=True, note=lambda text: None)

    def rule(updates, weights):
        clients = [*range(len(updates))]
        turn = Turn(scene, federation, clients, scene.network.initial, first, 1.0, None)
        announced = aggregator.announce(turn)
        blocks = zip(like, updates.split([t.numel() for t in like.values()], 1), strict=True)
        values = Tensors({key: block.reshape(-1, *like[key].shape) for key, block in blocks})
        before = values.map(torch.clone)
        found = aggregator.aggregate(Uploads(scene, clients, 1, announced, values, weights), turn)
        torch.testing.assert_close(values, before, rtol=0, atol=0)
        assert {key: t.shape for key, t in found.items()} == {k: t.shape for k, t in like.items()}
        return torch.cat([found[key].flatten() for key in like]).float()

    return rule, sum(tensor.numel() for tensor in like.values())


def check_rule(name):
    rule, length = rule_of(name)
    with seeded_torch(0, "uploads"):
        updates, order = 0.01 * (1 + torch.randn(7, length)), torch.randperm(7)
    weights = torch.arange(1.0, 8).double()
    found = rule(updates, weights)
    assert found.isfinite().all() and found.equal(rule(updates, weights))
    torch.testing.assert_close(rule(updates[order], weights[order]), found)
    assert not rule(0 * updates, weights).any(), "It moves though no client does."
    for count in (1, 7):
        # FLTrust leaves out an update that points away from the server's own.
        both = (sign * rule(sign * updates[[0] * count], weights[:count]) for sign in (1, -1))
        common = max(both, key=torch.linalg.norm)
        if name in RESCALES:
            common *= updates[0].norm() / common.norm()
        torch.testing.assert_close(common, updates[0])


@pytest.mark.parametrize("name", NAMES)
def test_it_keeps_the_contract(run, name):
    check_rule(name)
    check_runs(run, PROBLEM, BRIEF, {"aggregator": {"name": name} | EXAMPLES.get(name, {})})


class Sums(Aggregator):
    def aggregate(self, uploads, turn):
        return uploads.values.map(lambda stack: stack.sum(0))


class TakesTheFirst(Aggregator):
    def aggregate(self, uploads, turn):
        return uploads.values.map(lambda stack: stack[0])


class SortsInPlace(Aggregator):
    def aggregate(self, uploads, turn):
        return uploads.values.map(lambda stack: stack.copy_(stack.sort(0).values)[len(stack) // 2])


@pytest.mark.parametrize("aggregator", [Sums, TakesTheFirst, SortsInPlace])
def test_a_faulty_aggregator_is_caught(aggregator):
    with pytest.raises(AssertionError):
        check_rule(aggregator)
