"""The server half of the supervised workload, with validation and early stopping."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError, suggest
from fedlab.base.randomness import generator, seeded_torch
from fedlab.core.data.rows import Rows
from fedlab.core.data.sensitive import groups_of
from fedlab.core.learning import SupervisedExperiment
from fedlab.core.metrics.metric import write_plots
from fedlab.core.metrics.scorer import Scorer
from fedlab.core.run_folder import write_atomically
from fedlab.core.scoring import CLIENTS_FILE, WITHHELD, EarlyStopping
from fedlab.core.tasks import Classification
from fedlab.core.updates import Metrics, Reply
from fedlab.core.workload import Call, Federation

from .learning import LearningServer, released
from .tally import cohort_means, started_at_class_means

MAX_SCORED_CLIENTS = 1000


class SupervisedServer(LearningServer[SupervisedExperiment]):
    """With early stopping, `state["best"]` holds the best model so far, its round and scores."""

    def agree(self, descriptions: list[Tree]) -> Tree:
        validators = sorted(client for node in descriptions for client in node["validators"])
        return super().agree(descriptions) | {"validators": validators}

    def prepare(self, agreed: Tree) -> None:
        super().prepare(agreed)
        experiment = self.experiment
        self._task, self._validators = experiment.task_for(self.schema), agreed["validators"]
        self._scorer = Scorer(self._task, experiment.metrics, self.schema)
        self._pool_always = self._pool_validation = experiment.evaluation.pooled == "always"
        self._withheld = False
        if stopping := experiment.early_stopping:
            self._pool_validation |= self._check(stopping)
            # A longer run would not validate this round.
            self.last_round_is_partial = experiment.rounds % experiment.evaluate_every > 0

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        if federation.round == 1 and hasattr(self.network.module, "start_at"):
            state = state | {"model": started_at_class_means(self, state["model"], federation)}
        means = cohort_means(self, state["model"], federation)
        state, reply = self.train(state, federation, "train", **means)
        metrics = self.round_metrics(state, reply)
        experiment, round = self.experiment, federation.round
        stopping = experiment.early_stopping
        due = round % experiment.evaluate_every == 0 or (stopping and round == experiment.rounds)
        if not (self._validators and due):
            return state, metrics
        call = self._scoring("validation", released(state), self._pool_validation)
        scores = self.scores(federation.call(call))
        return (_watch(state, stopping, round, scores) if stopping else state), metrics | scores

    def is_done(self, state: Tree) -> bool:
        return state.get("stopped", False) or super().is_done(state)

    def evaluation(self, state: Tree) -> Call | None:
        return self._scoring("test", released(state), self._pool_always) if self._testers else None

    def scores(self, reply: Reply) -> Metrics:
        marks = {name for name in reply.metrics if name.startswith(WITHHELD)}
        self._withheld |= bool(marks)
        sums = {name: total for name, total in reply.metrics.items() if name not in marks}
        means = super().scores(replace(reply, metrics=sums))
        return means | self._scorer.pooled(reply.total, _withheld(reply))

    def model(self, state: Tree) -> Mapping[str, Tensor]:
        return super().model(state.get("best", state))

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        """The metrics of the model that the run leaves."""
        final, best = super().finish(state, federation, folder), state.get("best")
        model, pooled = released(best or state), self.experiment.evaluation.pooled
        if best:
            final |= best["scores"] | {"best_round": best["round"]}
            federation.note(f"Early stopping keeps the model of round {best['round']}.")
        elif self._validators and self.experiment.rounds % self.experiment.evaluate_every:
            final |= self.scores(federation.call(self._scoring("validation", model, False)))
        if self._testers and (best or pooled == "last" or self.experiment.metrics):
            reply = federation.call(self._scoring("test", model, pooled != "never"))
            final |= self.scores(reply)
            if self.experiment.metrics:
                write_plots(folder, self._scorer.plots(reply.total, _withheld(reply)))
        elif self.experiment.metrics:
            federation.note("The metrics need test rows. Set data.test_fraction=0.2.")
        if self._testers and self.experiment.evaluation.by_client != "none":
            clients = self._score_each(model, federation)
            write_atomically(folder / CLIENTS_FILE, json.dumps(clients).encode())
        if self._withheld:
            federation.note("Some metrics are left out: they need counts under a site's min-count.")
        classes = self.schema.outputs
        if isinstance(self._task, Classification) and len(classes) == 2 and pooled != "never":
            positive = classes[self._task.positive_class]
            federation.note(f"F1 and AUPRC concern the class '{positive}' (task.positive).")
        return final

    def _scoring(self, split: str, model: Tree, pooled: bool) -> Call:
        clients = self._testers if split == "test" else self._validators
        payload = {"model": model, "split": split} | ({"statistics": "summed"} if pooled else {})
        return Call("evaluate", clients, payload, quorum=0, read_only=True)

    def _score_each(self, model: Tree, federation: Federation) -> list[dict[str, object]]:
        experiment, clients, names = self.experiment, self._testers, self.schema.client_names
        if len(clients) > MAX_SCORED_CLIENTS:
            rng = generator(experiment.seed, "scored clients")
            clients = rng.choice(clients, MAX_SCORED_CLIENTS, replace=False).tolist()
            federation.note(f"The spread over clients is that of {len(clients):,} random ones.")
        apart = {"statistics": "apart"} if experiment.evaluation.by_client == "all" else {}
        call = Call("evaluate", clients, {"model": model, **apart}, gather=True, quorum=0)
        return [
            {"client": client, "name": names[client] if names else str(client)}
            | {"test_rows": round(update.weight)}
            | {
                name.removeprefix("client_mean_"): value
                for name, value in update.metrics.items()
                if name.startswith("client_mean_")
            }
            for client, update in federation.call(replace(call, read_only=True)).each.items()
        ]

    def _check(self, stopping: EarlyStopping) -> bool:
        """Refuse what cannot work, and say whether the watched metric needs statistics."""
        if not self._validators:
            raise InputError(
                "early_stopping needs validation rows. Add data.validation_fraction=0.1."
            )
        if self.network.kept:
            raise InputError(
                f"early_stopping cannot keep the best model under {self.experiment.strategy.name}, "
                "because each client has its own. Remove it, and choose rounds by the curve."
            )
        schema, task = self.schema, self._task
        one_class = schema.task == "classification"
        targets = torch.zeros(2).long() if one_class else torch.zeros(2, len(schema.outputs))
        try:
            with torch.no_grad(), seeded_torch(self.experiment.seed, "trial"):
                outputs = self.network.module.eval()(inputs := torch.zeros(2, *schema.shape))
                means = ["loss", *task.metrics(outputs, targets)]
                groups = torch.ones(2, len(groups_of(schema.sensitive)))
                tables = self._scorer.statistics(outputs, Rows(inputs, targets, sensitive=groups))
                pooled = list(self._scorer.numbers(tables))
        except Exception:  # the nodes make the same trial, and explain what does not fit
            return True
        if (name := stopping.watched.removeprefix("validation_")) not in means + pooled:
            raise InputError(
                f"early_stopping.metric: this task has no '{name}'. {suggest(name, means + pooled)}"
            )
        return name in pooled


def _withheld(reply: Reply) -> set[str]:
    return {name.removeprefix(WITHHELD) for name in reply.metrics if name.startswith(WITHHELD)}


def _watch(state: Tree, stopping: EarlyStopping, round: int, scores: Metrics) -> Tree:
    """The state with the best model so far, and with whether the patience has run out."""
    if math.isnan(merit := stopping.merit(scores)):
        return state
    if "best" not in state or merit > stopping.merit(state["best"]["scores"]):
        state = state | {"best": {"model": released(state), "round": round, "scores": scores}}
    if "gain" not in state or merit > state["gain"]["merit"] + stopping.min_delta:
        state = state | {"gain": {"merit": merit, "round": round}}
    return state | {"stopped": round - state["gain"]["round"] >= stopping.patience}
