"""Fits the reward model, online and on logs alike."""

from fedlab.base.codec import Tree
from fedlab.core import registry
from fedlab.core.bandit.saved import starting_at
from fedlab.core.bandit.settings import Rule
from fedlab.core.data.schema import Schema
from fedlab.core.learning import LearningExperiment
from fedlab.core.workload import Node

from ..training.learner import Learner


def reward_learner(experiment: LearningExperiment, rule: Rule, agreed: Tree, node: Node) -> Learner:
    schema = Schema.from_tree(agreed["schema"])
    # On the played arm's output alone, these tasks are the log-loss and the squared loss.
    schema.task = "multilabel" if rule.loss == "log" else "regression"
    task = registry.find("task", schema.task)(name=schema.task)
    return Learner(starting_at(experiment, agreed), schema, task, node)
