"""The server half of the bandit workload. A round is an epoch."""

from pathlib import Path
from statistics import fmean

import numpy as np

from fedlab.core import Federation, Metrics, Schema, Tree
from fedlab.workloads.bandit.experiment import BanditExperiment
from fedlab.workloads.bandit.saved import SavedPolicy, starting_at, write_policy

from ..training.half import LearningServer


class BanditServer(LearningServer[BanditExperiment]):
    def __init__(self, experiment: BanditExperiment) -> None:
        super().__init__(experiment)
        bandit, last = experiment.bandit, self.total_rounds()
        endless = bandit.model_copy(update={"horizon": 2**62})
        self.last_round_is_partial = bandit.steps_after(last) < endless.steps_after(last)

    def agree(self, descriptions: list[Tree]) -> Tree:
        agreed, experiment = super().agree(descriptions), self.experiment
        if not experiment.bandit.warm_start:
            return agreed
        saved = SavedPolicy(experiment.bandit.warm_start, "bandit.warm_start")
        saved.require(experiment.model, experiment.bandit, "bandit")
        own = Schema.from_tree(agreed["schema"])
        inherited = saved.agreed(own, by_position=experiment.environment is not None)
        return agreed | inherited | {"interactions": saved.facts["interactions"]}

    def prepare(self, agreed: Tree) -> None:
        self.experiment = starting_at(self.experiment, agreed)
        self._seen_before = agreed.get("interactions", 0)
        super().prepare(agreed)

    def start(self) -> Tree:
        return super().start() | {"earned": {"interactions": 0.0, "reward": 0.0}}

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        state, reply = self.train(state, federation, "play", gamma=self._gamma(state))
        epoch, earned = reply.metrics, dict(state["earned"])
        for name, value in epoch.items():
            earned[name] = earned.get(name, 0.0) + value
        steps = self.experiment.bandit.steps_after(federation.round)
        metrics = {}
        if earned["interactions"]:  # real sites withhold their earnings under privacy
            metrics = {
                "mean_reward": earned["reward"] / earned["interactions"],
                "epoch_reward": epoch.get("reward", 0) / max(epoch.get("interactions", 0), 1),
                "interactions": int(earned["interactions"]),
            }
        if "regret" in earned:
            metrics["mean_regret"] = earned["regret"] / earned["interactions"]
        state = state | {"earned": earned, "steps": steps}
        return state, metrics | {"steps": steps} | self.round_metrics(state, reply)

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        facts = {"interactions": self._seen(state), "reward_range": [0.0, 1.0]}
        personal = bool(self.network.kept)
        write_policy(folder, self.experiment.bandit, self._gamma(state), personal=personal, **facts)
        return super().finish(state, federation, folder)

    def _training_rows(self, round: int) -> np.ndarray:
        bandit = self.experiment.bandit
        speeds = np.resize(bandit.speeds, self.experiment.population)
        forgotten = 0 if bandit.memory == "all" else bandit.steps_after(round - 1)
        rows = np.ceil(speeds * bandit.steps_after(round)) - np.ceil(speeds * forgotten)
        return rows.astype(np.int64)

    def _gamma(self, state: Tree) -> float:
        return self.experiment.bandit.gamma_after(self._seen(state), len(self.schema.outputs))

    def _seen(self, state: Tree) -> float:
        # A model that is never averaged has seen only one agent's interactions.
        learners = 1 if self.network.shared else self.experiment.population
        seen = state["earned"]["interactions"]
        if self.experiment.privacy:  # the true count would show who took part
            clients, speeds = self.experiment.clients, self.experiment.bandit.speeds
            seen = state.get("steps", 0) * (clients.per_round or clients.count) * fmean(speeds)
        return self._seen_before + seen / learners
