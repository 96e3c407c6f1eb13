"""Fits the reward model, online and on logs alike."""

from fedlab.core import LearningExperiment, Node, Schema, Tree
from fedlab.plugins import registry
from fedlab.workloads.bandit.saved import starting_at
from fedlab.workloads.bandit.settings import PolicySettings

from ..training.learner import Learner


def reward_learner(
    experiment: LearningExperiment, rule: PolicySettings, agreed: Tree, node: Node
) -> Learner:
    schema = Schema.from_tree(agreed["schema"])
    # On the played arm's output alone, these tasks are the log-loss and the squared loss.
    schema.task = "multilabel" if rule.loss == "log" else "regression"
    task = registry.find("task", schema.task)(name=schema.task)
    return Learner(starting_at(experiment, agreed), schema, task, node)
