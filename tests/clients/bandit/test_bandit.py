import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from kit import client_states, model_bytes, shared
from scipy import stats
from sklearn.datasets import load_digits

import fedlab
from fedlab.clients.bandit.worlds import LabelledData
from fedlab.core import Environment
from fedlab.workloads.bandit import exploration
from fedlab.workloads.bandit.settings import Bandit

LINEAR = {"workload": "bandit", "environment": {"name": "linear"}, "bandit": {"horizon": 1000}}
SCORES = arrays(float, (3, 6), elements=st.sampled_from([0.0, 1.0]) | st.floats(-1e6, 1e6))


@given(SCORES, st.sampled_from([0.0, 1.0, 7000.0, 1e308]))
def test_inverse_gap_weights_are_a_distribution(scores, gamma):
    best = exploration.best_arms(scores, np.random.default_rng(0))
    p = exploration.inverse_gap_weights(scores, best, gamma)
    assert p.sum(1) == pytest.approx(1) and p.min() >= 0
    assert (scores[range(3), best] == scores.max(1)).all()
    assert p[np.arange(6) != best[:, None]].max() <= 1 / 6
    if gamma == 0:
        assert p == pytest.approx(np.full((3, 6), 1 / 6))


def test_inverse_gap_weights_by_hand_with_an_absent_arm():
    p = exploration.inverse_gap_weights(np.array([[0.5, 0.9, -np.inf, 0.1]]), np.array([1]), 10)
    assert p[0] == pytest.approx([1 / 7, 1 - 1 / 7 - 1 / 11, 0, 1 / 11])


def test_draws_follow_the_distribution_and_ties_break_evenly():
    rng, p = np.random.default_rng(0), np.array([0.2, 0, 0.5, 0.3])
    counts = np.bincount(exploration.draw(np.tile(p, (9000, 1)), rng))
    assert counts[1] == 0 and stats.chisquare(counts[p > 0], 9000 * p[p > 0]).pvalue > 0.01
    ties = np.bincount(exploration.best_arms(np.tile([1.0, 0, 1, 1], (9000, 1)), rng))
    assert ties[1] == 0 and stats.chisquare(ties[[0, 2, 3]]).pvalue > 0.01


@given(st.integers(1, 3000), st.integers(1, 300))
def test_epochs_double_up_to_the_cap_and_fill_the_horizon(horizon, cap):
    lengths = []
    while sum(lengths) < horizon:
        lengths.append(min(2 ** len(lengths), cap, horizon - sum(lengths)))
    bandit = Bandit(horizon=horizon, max_epoch=cap)
    assert [bandit.interactions(0, epoch + 1) for epoch in range(bandit.epochs)] == lengths


def test_the_learner_reads_no_reward_but_the_played_arms(run, monkeypatch):
    settings = "bandit", "bandit.horizon=100", f"data.path={shared('data/emotions/emotions.arff')}"
    honest, prepare, rewards = run(*settings), LabelledData.prepare, LabelledData.rewards

    def hide(self, schema):
        prepare(self, schema)
        self.true, self._train.rows.targets = self._train.rows.targets, None

    def reveal_played(self, *played):
        self._train.rows.targets = self.true
        found, self._train.rows.targets = rewards(self, *played), None
        return found

    monkeypatch.setattr(LabelledData, "prepare", hide)
    monkeypatch.setattr(LabelledData, "rewards", reveal_played)
    assert model_bytes(run(*settings)) == model_bytes(honest)
    assert client_states(honest)[0]["log"]["rewards"].shape == (100,)


def test_regret_falls_with_time_and_with_agents(run):
    by_agents = [run(LINEAR, f"clients.count={count}") for count in (1, 4, 16)]
    regrets = [results.metrics["mean_regret"] for results in by_agents]
    assert regrets[0] > regrets[1] > regrets[2] > 0
    curve = [line["mean_regret"] for line in by_agents[1].history[5:]]
    assert curve == sorted(curve, reverse=True)


def test_lsgd_pfl_wins_where_only_part_of_the_truth_is_shared(run):
    def regret(strategy):
        settings = (
            "environment.personal=0.3",
            "environment.features=30",
            f"strategy.name={strategy}",
        )
        settings += ("train.steps=100", "environment.noise=0.3")  # each fit must converge
        searched = [("train.lr=0.3", f"bandit.gamma_scale={scale}") for scale in (3, 10)]
        return min(run(LINEAR, *settings, *more).metrics["mean_regret"] for more in searched)

    assert regret("lsgd-pfl") < 0.9 * min(regret("fedavg"), regret("local"))


class Coins(Environment):
    features: int = 0
    arms: int = 4
    payout: float = 1.0

    def contexts(self, agent, count, rng):
        return np.zeros((count, 0))

    def rewards(self, agent, contexts, arms, rng):
        return self.payout * (rng.random(len(arms)) < np.array([0.2, 0.5, 0.8, 0.4])[arms])


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_users_environment_with_no_features_finds_the_best_arm(run):
    results = run("bandit", {"environment.name": Coins})
    assert results.metrics["epoch_reward"] > 0.72
    assert fedlab.load_policy(results.folder).probabilities([]).argmax() == 2


def test_rewards_that_the_log_loss_cannot_fit_are_refused(run):
    with pytest.raises(fedlab.InputError, match="squared"):
        run("bandit", {"environment": {"name": Coins, "payout": 5.0}})


def test_agents_differ_in_speed_and_arms(run):
    results = run(
        "bandit",
        "bandit.horizon=200",
        "bandit.speeds=[1, 0.25]",
        'bandit.arm_sets=[[0, 1], ["7", 8, 9]]',
    )
    logs = [state["log"] for state in client_states(results).values()]
    assert [len(log["arms"]) for log in logs] == [200, 50] * 5
    assert [set(log["arms"]) for log in logs] == [{0, 1}, {7, 8, 9}] * 5
    assert results.metrics["interactions"] == 1250
    policy = fedlab.load_policy(results.folder, agent=1)
    assert np.flatnonzero(policy.probabilities(np.zeros(64))).tolist() == [7, 8, 9]


def test_a_partition_gives_each_agent_its_own_rows(run):
    def seen(*changes):
        states = client_states(run("bandit", "bandit.horizon=300", *changes))
        return [set(states[agent]["log"]["contexts"]) for agent in (0, 1)]

    assert set.intersection(*seen())
    assert not set.intersection(*seen("clients.partition=iid"))


def test_the_baselines(run):
    def reward(name, *changes):
        return run("bandit", f"bandit.exploration={name}", *changes).metrics["mean_reward"]

    assert reward("uniform") == pytest.approx(0.1, abs=0.01)
    assert 0.45 < reward("epsilon-greedy", "bandit.epsilon=0.5") < 0.5 + 0.5 * 0.1
    assert reward("greedy") == reward("epsilon-greedy", "bandit.epsilon=0")


def test_the_paper_preset(run):
    config = run(
        "bandit", "bandit.preset=paper", "bandit.horizon=40", "strategy.name=fedprox"
    ).config
    assert (config["model"]["hidden"], config["bandit"]["gamma"]) == ([256, 256], 7000)
    assert (config["strategy"]["mu"], config["train"]["lr"], config["train"]["batch_size"]) == (
        0.02,
        0.1,
        128,
    )


@pytest.mark.parametrize("strategy", ["fedadagrad", "local"])
def test_the_policy_acts_on_raw_rows(run, strategy):
    results, digits = run("bandit", f"strategy.name={strategy}"), load_digits()
    policy = fedlab.load_policy(results.folder, agent=0, seed=0)
    played = [policy.act(row) for row in digits.data[:100]]
    assert np.mean([arm for arm, _ in played] == digits.target[:100]) > 0.8
    assert played[0][1] == policy.probabilities(digits.data[0])[played[0][0]]
    by_name = dict(zip(digits.feature_names, digits.data[0], strict=True))
    assert (
        policy.probabilities(by_name) == policy.probabilities(torch.tensor(digits.data[0]))
    ).all()
    with pytest.raises(fedlab.InputError, match="64 values, but this one has 3"):
        policy.act([1, 2, 3])
