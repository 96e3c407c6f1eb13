import numpy as np
import pytest
import torch
from kit import SMALL
from torch import nn

from fedlab.clients.training import block_size
from fedlab.clients.training.block_size import rows_that_fit, spans
from fedlab.core import Model, Schema
from fedlab.core.network import Network
from fedlab.models.cnn import CNN
from fedlab.models.resnet import ResNet
from fedlab.results.evaluation import evaluate
from fedlab.results.predictor import Trained
from fedlab.strategies.fedavg import FedAvg


class Spread(nn.Module):
    """It has no layers, draws at random, and forms a weight far larger than its activations."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.width = nn.Parameter(torch.ones(1)), width

    def forward(self, rows):
        weight = self.weight * torch.rand(rows.shape[1], self.width)
        return (rows @ weight)[:, :2]


def given(module):
    class Given(Model):
        def build(self, shape, outputs):
            return module

    return Given()


def fit(model, *shape):
    schema = Schema("classification", ["a", "b"], shape)
    network = Network(model, schema, FedAvg(), seed=0)
    network.module.eval()
    return rows_that_fit(network, torch.zeros(20, *shape), torch.arange(20))


def test_a_block_keeps_the_largest_activation_within_4_mib():
    assert fit(CNN(channels=[32, 64]), 1, 28, 28) == 2**22 // (32 * 28 * 28 * 4)
    assert fit(ResNet(blocks=[1, 1], width=16, norm="batch"), 3, 32, 32) == 64
    assert fit(given(Spread(2**14)), 10) == 64


def test_mapped_images_are_scored_in_such_blocks_too(run, tmp_path):
    seen = []

    def build(inputs, outputs):
        module = Spread(2**14)
        module.register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
        return module

    np.save(tmp_path / "inputs.npy", np.ones((400, 10), np.float32))
    np.save(tmp_path / "targets.npy", np.arange(400) % 2)
    data = {"name": "mapped", "path": str(tmp_path), "test_fraction": 0.5}
    run({"rounds": 1, "data": data, "clients": {"count": 1}, "model": {"name": build}})
    assert max(seen) == 64


def test_a_block_has_at_least_16_rows_and_at_most_the_models_own_limit():
    assert fit(given(Spread(2**18)), 1) == 16
    assert fit(given(Spread(2)), 1) == Model._block_rows


def test_measuring_leaves_the_random_numbers_alone():
    model = given(Spread(2))
    before = torch.get_rng_state()
    fit(model, 1)
    assert torch.equal(torch.get_rng_state(), before)


def test_batch_norm_without_running_statistics_keeps_its_blocks():
    layers = nn.Linear(1, 2**14), nn.BatchNorm1d(2**14, track_running_stats=False)
    assert fit(given(nn.Sequential(*layers)), 1) == Model._block_rows


@pytest.mark.parametrize(
    ("count", "step", "sizes"),
    [(0, 4, []), (1, 4, [1]), (8, 4, [4, 4]), (9, 4, [4, 5]), (10, 4, [4, 4, 2]), (2, 1, [1, 1])],
)
def test_spans_hold_each_row_once_and_leave_none_alone(count, step, sizes):
    parts = [np.arange(count)[span].tolist() for span in spans(count, step)]
    assert [*map(len, parts)] == sizes
    assert [row for part in parts for row in part] == [*range(count)]


def test_a_run_evaluate_and_predict_score_in_these_blocks_with_the_same_results(run, monkeypatch):
    whole, inputs = run(SMALL, "rounds=1"), torch.linspace(-1, 1, 240).reshape(40, 6)
    expected = Trained(whole.folder).outputs(inputs)
    seen, call = [], Network.__call__

    def recorded(self, inputs):
        seen.append(len(inputs))
        return call(self, inputs)

    monkeypatch.setattr(Network, "__call__", recorded)
    monkeypatch.setattr(block_size, "_ACTIVATION_BYTES", 18 * 6 * 4)
    assert run(SMALL, "rounds=1").metrics == pytest.approx(whole.metrics)
    assert seen[-4:] == [18, 18, 18, 6]
    seen.clear()
    scores, _ = evaluate(whole.folder, None, None, print)
    assert scores["test_loss"] == pytest.approx(whole.metrics["test_loss"])
    assert seen[-4:] == [18, 18, 18, 6]
    torch.testing.assert_close(Trained(whole.folder).outputs(inputs), expected)
    assert seen[-3:] == [18, 18, 4]
