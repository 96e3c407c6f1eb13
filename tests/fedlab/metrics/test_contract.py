"""What every registered metric must do, and that the suite catches one that does not."""

import pytest
import torch
from contracts import GROUPS, example, rows_and_schema

import fedlab
from fedlab.core import Metric, seeded_torch
from fedlab.plugins import registry

EXAMPLES = {}
"""For a metric that two classes with groups do not fit: an experiment and its changes."""
NAMES = registry.names("metric")


def settings_of(name):
    return *EXAMPLES.get(name, GROUPS), {"metrics": [name]}


def check_sums(name):
    """Three clients, of which one has a single row, must give what all their rows give at once."""
    experiment = example(settings_of(name))[0]
    take, schema = rows_and_schema(experiment)
    rows, metric = take(), experiment.metrics[0].fitted(schema, experiment.task_for(schema))
    with seeded_torch(0, "outputs"):
        outputs, order = torch.randn(len(rows), len(schema.outputs)), torch.randperm(len(rows))
    whole = metric.statistics(outputs, rows)
    parts = [metric.statistics(outputs[own], rows.take(own)) for own in order.tensor_split([1, 30])]
    assert all(part[key].shape == whole[key].shape for part in parts for key in whole)
    added = {key: sum(part[key] for part in parts) for key in whole}
    torch.testing.assert_close(added, whole)
    numbers = metric.pooled(whole)
    assert numbers or metric.plots(whole), "It reports nothing."
    assert metric.pooled(added) == pytest.approx(numbers)
    coarse = metric.coarsened(whole, 5)
    assert all(table.shape == whole[key].shape for key, table in coarse.items())
    return numbers


@pytest.mark.parametrize("name", NAMES)
def test_it_keeps_the_contract(run, name):
    numbers = check_sums(name)
    still = *settings_of(name), "rounds=1", "train.lr=1e-20"
    one, many = run(*still), run(*still, "clients.count=5", workers=2)
    for key in numbers:
        assert many.metrics[f"test_{key}"] == pytest.approx(one.metrics[f"test_{key}"], rel=1e-4)
    assert len(many.plots) == len(one.plots)
    whole = run(*settings_of(name), "rounds=2")
    resumed = fedlab.resume(run(*settings_of(name), "rounds=1").folder, "rounds=2", quiet=True)
    assert (resumed.metrics, resumed.plots) == (whole.metrics, whole.plots)


class Averages(Metric):
    def statistics(self, outputs, rows):
        return {"mean": outputs.mean()}

    def pooled(self, totals):
        return {"mean": float(totals["mean"])}


class Ragged(Averages):
    def statistics(self, outputs, rows):
        return {"mean": outputs[:, 0]}


@pytest.mark.parametrize("metric", [Averages, Ragged])
def test_a_faulty_metric_is_caught(metric):
    with pytest.raises(AssertionError):
        check_sums(metric)
