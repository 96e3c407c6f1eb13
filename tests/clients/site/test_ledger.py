"""A site's ε as a total over all runs."""

import math
import shutil

import numpy as np
import pytest
from opacus.accountants import RDPAccountant
from sites import scaffold

import fedlab
from fedlab.clients.site.ledger import Ledger
from fedlab.core import accounting
from fedlab.core.accounting import ORDERS


def private(sites, epsilon, name="local"):
    privacy = {"name": name, "epsilon": epsilon}
    return sites.run(scaffold(sites.data), "rounds=2", {"privacy": privacy})


@pytest.fixture
def total(sites):
    sites.configure("north", max_epsilon=8.0, epsilon_scope='"total"')
    return sites


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize("seed", range(3))
def test_what_the_ledger_admits_stays_within_the_limit_by_opacus(tmp_path, seed):
    rng, reference = np.random.default_rng(seed), RDPAccountant()
    kinds = [(4.0, 1.0, 1), (1.2, 0.05, 20), (2.0, 0.2, 5), (9.0, 1.0, 1)]
    for run in rng.integers(len(kinds), size=120):
        multiplier, rate, steps = kinds[run]
        ledger = Ledger(tmp_path / "ledger.json", 6.0, 1e-5)  # anew, as after a crash
        if ledger.spend(f"run {run}", steps * accounting.divergences(multiplier, rate)):
            reference.history.append((multiplier, rate, steps))
    assert 5.7 < reference.get_epsilon(1e-5, alphas=[*ORDERS[:50]]) <= 6.0
    assert 0.95 < sum(ledger.shares().values()) <= 1


def test_gaussian_uploads_add_up_as_in_closed_form(tmp_path):
    """Their divergence is α / 2z², and ε = D + log(1 − 1/α) − log(δα) / (α − 1)."""
    room = (
        (8 - math.log(1 - 1 / a) + math.log(1e-5 * a) / (a - 1)) / (a / (2 * 5**2)) for a in ORDERS
    )
    ledger, upload = Ledger(tmp_path / "ledger.json", 8.0, 1e-5), accounting.divergences(5.0, 1.0)
    assert sum(ledger.spend(f"run {k}", upload) for k in range(99)) == int(max(room))


@pytest.mark.parametrize("name", ["local", "dp-sgd"])
def test_one_run_may_take_the_whole_total_and_leaves_nothing(total, name):
    assert private(total, 8.0, name).summary["client_updates"] == 6
    shutil.rmtree(total.kits["north"].state)
    total.restart("north")
    with pytest.raises(fedlab.InputError, match=r"over all runs\. Of that 0\.\d% is left"):
        private(total, 1.0)
    total.configure("north", epsilon_scope='"run"')
    assert private(total, 1.0).status == "finished"


def test_runs_add_up_and_a_resumed_one_pays_only_for_its_rest(total):
    private(total, 5.0, "dp-sgd")
    total.faults["west", 2] = lambda *_: total.offline.add("west") or []
    privacy = {"privacy": {"name": "local", "epsilon": 5.0, "planned_rounds": 4}}
    total.run(scaffold(total.data), "rounds=2", privacy)
    total.offline.clear()
    assert total.resume("rounds=4").summary["client_updates"] == 11
    with pytest.raises(fedlab.InputError, match=r"site 'north'.* would take \d\d\.\d%"):
        private(total, 5.0)


def test_an_upload_is_counted_before_it_leaves_and_none_leaves_past_the_total(total):
    def spent_elsewhere(sites, name, request):
        ledger = Ledger(sites.kits[name].path / "ledger.json", 8.0, 1e-5)
        assert len(ledger.shares()) == 1
        while ledger.spend("another run", accounting.divergences(4.0, 1.0)):
            pass
        return [sites.answer(name, request)]

    total.faults["north", 2] = spent_elsewhere
    assert private(total, 5.0).summary["client_updates"] == 5


def test_a_total_counts_no_noise_of_the_servers(total):
    total.configure("north", privacy='"central"')
    with pytest.raises(fedlab.InputError, match="only noise that it adds itself"):
        private(total, 1.0, "central")


@pytest.mark.parametrize("text", ["", "{}", '{"order": 2.1, "runs": {}}'])
def test_a_damaged_ledger_refuses_every_run(total, text):
    (total.kits["north"].path / "ledger.json").write_text(text)
    with pytest.raises(fedlab.InputError, match=r"ledger\.json is damaged"):
        private(total, 1.0)
