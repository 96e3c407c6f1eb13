"""A call's settings for one client."""

from typing import ClassVar

import pytest
from kit import federation, quadratic

from fedlab.core import Call, RunError, SupervisedExperiment
from fedlab.server.supervised.half import SupervisedServer


def reached(run, each, *overrides, **payload):
    """Where clients with 2, 4 and 3 rows get, from 0 toward 1, in steps of one row."""
    found = {}

    class Asking(SupervisedServer):
        def round(self, state, federation):
            call = Call("train", [0, 1, 2], {"model": state["model"], **payload}, each, True)
            updates = federation.call(call).each
            found.update({c: one.values["delta/weight"].item() for c, one in updates.items()})
            return state, {}

    class Asked(SupervisedExperiment):
        server_half: ClassVar = Asking

    experiment = federation(*([quadratic(1, 1)] * rows for rows in (2, 4, 3)))
    run(experiment | {"workload": Asked, "rounds": 1}, "train.batch_size=1", *overrides)
    return [found[client] for client in range(3)]


@pytest.mark.parametrize("trainer", ["auto", "plain"])
def test_a_client_takes_its_share_of_the_steps_and_at_least_one(run, trainer):
    each = {1: {"work": 0.25}, 2: {"work": 0.0}}
    found = reached(run, each, "train.epochs=3", f"train.trainer={trainer}")
    assert found == pytest.approx([1 - 0.9**steps for steps in (6, 3, 1)])


def test_a_clients_own_settings_go_over_the_calls(run):
    found = reached(run, {1: {"train": {"lr": 0.5, "epochs": 2}}}, train={"lr": 0.2})
    assert found == pytest.approx([1 - 0.8**2, 1 - 0.5**8, 1 - 0.8**3])


def test_other_keys_and_uncounted_private_steps_are_refused(run):
    with pytest.raises(RunError, match=r"cannot change train\.optimizer"):
        reached(run, {}, train={"optimizer": "adam"})
    private = "privacy.name=dp-sgd", "privacy.noise_multiplier=1"
    with pytest.raises(RunError, match="allows no others"):
        reached(run, {}, *private, train={"epochs": 9}, announced={})
