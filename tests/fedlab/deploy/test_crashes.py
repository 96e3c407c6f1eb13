"""Real processes are killed and cut off in the middle of a round. The tests share a federation."""

import psutil
import pytest
from kit import assert_same_models
from machines import PATIENCE_S
from sites import NAMES, assert_c_is_the_mean, scaffold

import fedlab
from fedlab.protocol.run_folder import RunFolder

pytestmark = [pytest.mark.long, pytest.mark.flower]

ROUNDS = 6

# West halts in its third round, until the test has done its harm and takes the file away.
GATED = """
import pathlib, time
from fedlab.strategies.scaffold import Scaffold

class Gated(Scaffold):
    def upload(self, local):
        gate = pathlib.Path("gate")
        if gate.exists():
            gate.write_text(gate.read_text() + ".")
            if gate.read_text() == "...":
                while gate.exists():
                    time.sleep(0.1)
        return super().upload(local)
"""


@pytest.fixture(scope="module")
def undisturbed(tables, tmp_path_factory):
    out = tmp_path_factory.mktemp("simulated")
    return fedlab.run(scaffold(tables), f"rounds={ROUNDS}", out=out, quiet=True)


class Trial:
    """A run that has accepted two rounds, and whose third is under way at west."""

    def __init__(self, federation, name, **settings):
        self._federation, self._name = federation, name
        self._gate = federation.kits["west"].path / "gate"
        self._gate.write_text("")
        (federation.folder / "server/gated.py").write_text(GATED)
        self._sent = len(federation.sent("east"))
        self.folder = RunFolder(federation.folder / "server" / name)
        gated = {"rounds": ROUNDS, "strategy": {"name": "gated.py:Gated"}, **settings}
        path = federation.experiment(name, scaffold("absent") | gated)
        self._start("submit", path, "--out", name)
        federation.wait(lambda: self._gate.read_text() == "..." or self.command.poll() is not None)
        assert self.command.poll() is None, self.output
        self._accepted = self.folder.read_metrics()

    def _start(self, *words):
        words = self._federation.operator(*words)
        self.command = self._federation.spawn("server", self._name, *words)

    @property
    def output(self):
        return self._federation.log(self._name)

    def open_the_gate(self):
        self._gate.unlink()

    def resume(self):
        self._start("resume", self._name)

    def ends_with(self, status):
        assert self.command.wait(PATIENCE_S) == status, self.output

    def finishes(self):
        """With every round, of which none that was accepted was played again."""
        self.ends_with(0)
        results = fedlab.load(self.folder.path)
        assert [line["round"] for line in results.history] == [*range(1, ROUNDS + 1)]
        assert results.history[: len(self._accepted)] == self._accepted
        sent = self._federation.sent("east")[self._sent :]
        trained = [line["round"] for line in sent if "train" in line["kind"]]
        assert [round for round in trained if round != 3] == [1, 2, *range(4, ROUNDS + 1)]
        assert_c_is_the_mean(results, self._federation.kits)
        return results


def test_a_killed_node_is_dropped_and_the_run_goes_on(federation):
    trial = Trial(federation, "node", quorum=2)
    federation.kill(federation.process("west", "worker"))
    trial.open_the_gate()
    results = trial.finishes()
    assert "Round 3: dropped client 2 (west): its node" in trial.output
    assert results.history[2]["dropped_clients"] == 1


def test_a_killed_machine_stops_a_run_that_needs_it_and_the_run_resumes(federation, undisturbed):
    trial = Trial(federation, "machine", quorum=3)
    children = psutil.Process(federation.supervisors["west"].pid).children()
    federation.kill(federation.supervisors["west"], *children)
    trial.open_the_gate()
    federation.supervisors["west"].wait()
    federation.start("west")
    trial.ends_with(1)
    assert "error: Round 3 has 2 valid updates and needs 3" in trial.output
    assert "Traceback" not in trial.output and "fedlab deploy resume" in trial.output
    trial.resume()
    assert_same_models(trial.finishes(), undisturbed, 1e-6)


def test_a_run_outlives_its_superlink(federation, undisturbed):
    trial = Trial(federation, "superlink", quorum=3)
    federation.wait(lambda: all(federation.sent(name)[-1]["round"] == 3 for name in NAMES[:2]))
    federation.kill(federation.process("server", "SuperLink"))
    trial.open_the_gate()
    assert_same_models(trial.finishes(), undisturbed, 1e-6)
    assert "Resuming after round 2" in trial.output


def test_a_killed_serverapp_is_resumed(federation, undisturbed):
    trial = Trial(federation, "serverapp")
    federation.kill(federation.process("server", "ServerApp"))
    trial.open_the_gate()
    assert_same_models(trial.finishes(), undisturbed, 1e-6)
    assert "The ServerApp was lost" in trial.output and "Resuming after round 2" in trial.output


def test_a_site_behind_a_partition_is_dropped_and_comes_back(federation):
    if not federation.namespaces:
        pytest.skip("needs network namespaces")
    trial = Trial(federation, "partition", quorum=2, deadline_seconds=12)
    with federation.cut_off("west"):
        trial.open_the_gate()
        federation.wait(lambda: "Round 3: dropped client 2 (west): it did not" in trial.output)
    history = trial.finishes().history
    assert history[2]["dropped_clients"] == 1 and "dropped_clients" not in history[-1]
