"""The exchange itself, through a workload whose clients follow a script."""

import math
import random

import pytest
import torch
from kit import SMALL, AwkwardModel, federation, model_bytes, quadratic, weight

import fedlab
from fedlab.core import Call, ClientHalf, Experiment, ServerHalf, Strategy, Task, Update, step
from fedlab.protocol import wire
from fedlab.server.engines.local import LocalGrid

FAULTS = {
    "nan": lambda: Update({"w": torch.tensor([1.0, math.nan, 1.0])}),
    "wrong shape": lambda: Update({"w": torch.ones(4)}),
    "broadcastable shape": lambda: Update({"w": torch.ones(1)}),
    "missing tensor": lambda: Update({}),
    "negative weight": lambda: Update({"w": torch.ones(3)}, weight=-1),
    "infinite metric": lambda: Update({"w": torch.ones(3)}, metrics={"loss": math.inf}),
    "exception": lambda: 1 / 0,
}


class Clients(ClientHalf):
    @step
    def visit(self, client):
        """Remembers the rounds that it took part in, and sends their number."""
        client.state = [*(client.state or []), [client.id, client.round]]
        if (client.id, client.round) == (1, 2) and self.experiment.fault:
            return FAULTS[self.experiment.fault]()
        assert {owner for owner, _ in client.state} == {client.id}
        return Update({"w": torch.full((3,), float(len(client.state)))}, weight=client.id + 1)


class Server(ServerHalf):
    def start(self):
        return {}

    def round(self, state, federation):
        cohort, gather = self.experiment.cohorts[federation.round - 1], self.experiment.gather
        reply = federation.call(Call("visit", cohort, shapes={"w": [3]}, gather=gather))
        total = (
            sum(u.values["w"] * u.weight for u in reply.each.values())
            if gather
            else reply.total["w"]
        )
        return state, {"total": total[0].item()}


class Scripted(Experiment):
    server_half, client_half = Server, Clients
    cohorts: list[list[int]]
    fault: str = ""
    gather: bool = False

    @property
    def population(self):
        return 3


def scripted(*cohorts, **settings):
    return {"workload": Scripted, "rounds": len(cohorts), "cohorts": [*cohorts], **settings}


def totals(results):
    return [line["total"] for line in results.history]


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_client_is_named_its_mates_count_and_its_round_never_happened(run, fault, gather):
    results = run(scripted([0, 1, 2], [0, 1, 2], [1], fault=fault, gather=gather))
    assert totals(results) == [1 + 2 + 3, 2 * (1 + 3), 2 * 2]
    (note,) = results.summary["notes"]
    assert note.startswith("Round 2: dropped client 1: ")
    assert results.history[1]["dropped_clients"] == 1


def test_state_follows_a_client_to_another_worker(run):
    experiment = scripted([2], [0], [1], [0], [2])
    first = run(experiment, "rounds=2", workers=1)
    assert totals(fedlab.resume(first.folder, "rounds=5", workers=3, quiet=True)) == [3, 1, 2, 2, 6]


def tamper(monkeypatch, change):
    """Let `change` rewrite the second node's answer in round 2."""
    deliver = LocalGrid.send_and_receive

    def tampering(self, messages):
        replies = deliver(self, messages)
        if (wire.read(messages[0])["body"] or {}).get("exchange") == 2:
            answer = wire.read(replies[1])
            change(answer["body"][0])
            replies[1] = wire.reply(answer, messages[1])
        return replies

    monkeypatch.setattr(LocalGrid, "send_and_receive", tampering)


@pytest.mark.parametrize(
    "change",
    [
        {"total": {"w": torch.full((3,), math.inf)}},
        {"total": {"w": torch.ones(1)}},
        {"weight": -2.0},
        {"accepted": [0, 1]},
        {"accepted": [1, 1]},
        {"metrics": None},
    ],
    ids=str,
)
def test_the_server_checks_a_nodes_sum_again(run, monkeypatch, change):
    tamper(monkeypatch, lambda answer: answer.update(change))
    results = run(scripted([0, 1, 2], [0, 1, 2], [1]), workers=2)
    assert totals(results) == [6, 2 * (1 + 3), 2 * 2]


def test_the_order_and_repetition_of_replies_change_no_bit(run, monkeypatch):
    settings = SMALL, {"model.name": AwkwardModel}
    orderly, deliver, rng = run(*settings, workers=3), LocalGrid.send_and_receive, random.Random(0)

    def shuffled(self, messages):
        replies = deliver(self, rng.sample(messages, len(messages))) * 2
        return rng.sample(replies, len(replies))

    monkeypatch.setattr(LocalGrid, "send_and_receive", shuffled)
    assert model_bytes(run(*settings, workers=3)) == model_bytes(orderly)


def test_a_round_is_one_exchange_with_its_evaluation(run, messages):
    plain = "evaluation.pooled=never", "evaluation.by_client=none"
    results = run(SMALL, "rounds=5", *plain)
    exchanges = [request["body"] for request, _ in messages[2:]]  # after describe and prepare
    steps = [[call["step"] for call in body["calls"]] for body in exchanges]
    assert steps[:2] == [["evaluate"], ["class_counts"]]  # round 0, for the report
    assert steps[2:] == [["train"], *[["evaluate", "train"]] * 4, ["evaluate"]]
    shorter = run(SMALL, "rounds=2", *plain)
    assert results.history[1] == shorter.history[1]  # a line scores the model after its own round


def test_bytes_count_each_client_as_a_machine(run):
    summary, weights = run(SMALL).summary, 6 * 5 + 5 + 5 * 3 + 3
    assert summary["bytes_up"] == summary["bytes_down"] == 3 * 4 * weights * 4


@pytest.mark.parametrize("how", ["nan", "raise"])
def test_one_bad_client_in_a_batched_chunk(run, how):
    class Poisoned(Strategy):
        def upload(self, local):
            if how == "raise" and 1 in local.clients:
                raise ValueError("no")
            factors = torch.tensor([math.nan if client == 1 else 1.0 for client in local.clients])
            return {"delta": local.delta() * factors}

    experiment = federation([quadratic(1, 1)], [quadratic(1, 100)], [quadratic(1, 3)])
    results = run(experiment, "rounds=1", {"strategy.name": Poisoned})
    assert weight(results) == pytest.approx(0.1 * (1 + 3) / 2)
    assert "Round 1: dropped client 1" in results.summary["notes"][0]


def test_an_empty_client_has_no_weight(run):
    for weighting in ("samples", "uniform"):
        results = run(
            federation([], [quadratic(1, 1)]), "rounds=1", f"strategy.weighting={weighting}"
        )
        assert weight(results) == pytest.approx(0.1)


def test_a_cohort_of_empty_clients_is_a_clear_failure(run):
    with pytest.raises(fedlab.RunError, match="none of its clients has a row"):
        run(federation([], [], [], [quadratic(1, 1)]), "clients.per_round=1")


def test_when_every_client_fails_the_model_stays_as_it_was(run, tmp_path):
    class Fragile(Strategy):
        def upload(self, local):
            return {"delta": local.delta() * (math.nan if local.x["weight"] > 0.15 else 1)}

    with pytest.raises(fedlab.RunError, match="Round 3 has 0 valid updates"):
        run(federation([quadratic(1, 1)]), {"strategy.name": Fragile}, out=tmp_path / "out")
    results = fedlab.load(tmp_path / "out")
    assert (results.status, results.summary["rounds"]) == ("failed", 2)
    assert weight(results) == pytest.approx(1 - 0.9**2)


def test_pooled_and_client_mean_metrics_are_both_named(run):
    from kit import Listed

    class Both(Listed):
        def tables(self, node):
            return super().tables(node)[0], super().tables(node)[0]

    class Marked(Task):
        def loss(self, outputs, targets):
            return outputs[:, 0] * 0

        def metrics(self, outputs, targets):
            return {"accuracy": targets[:, 0] % 10}

    # Test rows follow their target's decile, so targets in the hundreds stay with client 1.
    experiment = federation([[0, 1]] * 9 + [[0, 0]], [[0, 101]] * 45 + [[0, 100]] * 45)
    metrics = run(experiment, "rounds=1", {"data.name": Both, "task.name": Marked}).metrics
    assert metrics["test_accuracy"] == pytest.approx((9 + 45) / 100)
    assert metrics["client_mean_test_accuracy"] == pytest.approx((0.9 + 0.5) / 2)
