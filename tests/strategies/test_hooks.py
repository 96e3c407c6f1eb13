"""What a user's strategy or sampler can do through the hooks, and what refuses them."""

import pytest
import torch
from kit import SMALL, Awkward, assert_same_models, federation, model_bytes, quadratic, weight

import fedlab
from fedlab.core import InputError, Sampler, Strategy
from fedlab.testing import Quadratic, simulate

DP_SGD = {"privacy": {"name": "dp-sgd", "noise_multiplier": 1.0, "batch_fraction": 0.5}}
LOCAL = {"privacy": {"name": "local", "noise_multiplier": 1.0}}
MASKED = {"secure_aggregation": {"neighbours": 2}, "clients": {"per_round": 6}}
BOWLS = federation([quadratic(1, 2)], [quadratic(4, 3)] * 3)


class Doubled(Strategy):
    def loss_on_batch(self, batch, local):
        return 2 * batch.loss(batch.outputs())


class Again(Strategy):
    same: bool = True

    def gradient(self, g, local):
        return local.gradient_at(local.y, same_batch=self.same)


class Logs(Strategy):
    def begin(self, local):
        local.metrics["start"] = local.full_loss()

    def server_variables(self, x):
        return {"sum": x.zeros_like()}

    def combine(self, mean, server, share):
        server["sum"] = server["sum"] + mean["delta"]
        return mean["delta"]

    def metrics_to_log(self, server):
        return {"travelled": sum(tensor.sum() for tensor in server["sum"].values())}


class Early(Strategy):
    def upload_before_training(self, local):
        return {"slope": local.full_gradient()}

    def train(self, local):
        local.y -= local.server["slope"]


class Hardest(Sampler):
    def server_variables(self, scene):
        return []

    def draw_in_round(self, draw):
        assert len(draw.state) == draw.round - 1
        losses = draw.losses([c for c in range(6) if c not in draw.state])
        draw.state = [*draw.state, max(losses, key=losses.get)]
        return draw.state[-3:]


def test_a_doubled_loss_is_a_doubled_rate(run):
    doubled = run(SMALL, {"strategy.name": Doubled}, "train.lr=0.05")
    assert_same_models(doubled, run(SMALL, "train.lr=0.1"))


@pytest.mark.parametrize(
    "change", [{}, {"train.trainer": "plain"}, {"train.accumulate": 2, "train.clip_norm": 0.1}]
)
def test_a_second_gradient_at_the_same_point_is_the_first(run, change):
    assert_same_models(run(SMALL, change, {"strategy.name": Again}), run(SMALL, change))


def test_a_second_gradient_leaves_the_statistics_alone(run):
    settings = SMALL | {"model": {"name": Awkward}}
    twice, once = run(settings, {"strategy.name": Again}), run(settings)
    count = "norm.num_batches_tracked"
    assert twice.state_dict()[count] == once.state_dict()[count] > 0


def test_another_batch_differs_and_is_the_same_under_both_trainers(run):
    other = {"strategy": {"name": Again, "same": False}}
    batched = run(SMALL, other)
    assert_same_models(batched, run(SMALL, other, "train.trainer=plain"))
    assert (batched.state_dict()["0.weight"] - run(SMALL).state_dict()["0.weight"]).norm() > 1e-3


def test_clients_and_the_server_log_metrics():
    trace = simulate(Logs, [Quadratic(2.0), Quadratic(4.0, rows=3)], "rounds=2")
    assert trace.metrics[0]["train_start"] == pytest.approx((2 + 3 * 8) / 4)
    assert [line["travelled"] for line in trace.metrics] == pytest.approx(trace.w[1:])


def test_privacy_withholds_the_clients_metrics(run):
    assert "train_start" not in run(SMALL, LOCAL, {"strategy.name": Logs}).metrics


def test_the_first_exchange_reaches_the_same_round(run):
    results = run(BOWLS, "rounds=1", {"strategy.name": Early})
    assert weight(results) == pytest.approx((1 * 2 + 3 * 4 * 3) / 4)
    assert (results.summary["client_updates"], results.summary["bytes_up"]) == (2, 16)


def test_a_samplers_state_is_resumed(run):
    whole, half = (run(SMALL, {"sampler.name": Hardest, "rounds": n}) for n in (5, 2))
    assert model_bytes(fedlab.resume(half.folder, "rounds=5", quiet=True)) == model_bytes(whole)
    assert whole.summary["client_updates"] == 1 + 2 + 3 + 3 + 3


@pytest.mark.parametrize(
    ("part", "protection"),
    [
        *(({"strategy.name": one}, DP_SGD) for one in (Doubled, Again, Logs, Early)),
        *(({"strategy.name": Early}, protection) for protection in (LOCAL, MASKED)),
        *(({"sampler.name": Hardest}, protection) for protection in (DP_SGD, LOCAL, MASKED)),
    ],
)
def test_what_a_protection_cannot_cover_is_refused_even_if_undeclared(run, part, protection):
    with pytest.raises(InputError, match="cannot work together"):
        run(SMALL, part, protection)


class ReadsLater(Strategy):
    def begin(self, local):
        if local.clients[0] >= 0:  # and so not in the trial before round 1
            local.full_loss()


class ReadsInStep(Strategy):
    def gradient(self, g, local):
        return local.full_gradient()


class LogsOneNumber(Strategy):
    def begin(self, local):
        local.metrics["size"] = torch.ones(())


class LossOfRows(Strategy):
    def loss_on_batch(self, batch, local):
        return batch.outputs()[:, 0]


@pytest.mark.parametrize(
    ("strategy", "more", "message"),
    [
        (ReadsLater, DP_SGD, "reads a client's rows"),
        (ReadsInStep, {}, "during a descent"),
        (LogsOneNumber, {}, "one number per client"),
        (LossOfRows, {}, "must return one number"),
    ],
)
def test_a_misused_hook_is_named(run, strategy, more, message):
    with pytest.raises((InputError, fedlab.RunError), match=message):
        run(SMALL, {"strategy.name": strategy}, more)


def test_likely_settings_keep_their_names(run):
    class Mine(Strategy):
        loss: str = "hinge"
        metrics: int = 1
        batch_loss: float = 0.5

    assert model_bytes(run(SMALL, {"strategy.name": Mine})) == model_bytes(run(SMALL))
