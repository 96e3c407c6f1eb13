"""The interfaces that plug-ins are written against. Built-ins use the same ones."""

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError, RunError, suggest
from fedlab.base.randomness import generator, seeded_torch
from fedlab.base.tensors import Groups, Tensors
from fedlab.base.text import read_bytes, read_text

from .bandit.environment import Environment
from .data.census import agree_on_schema
from .data.delimited import read_csv
from .data.examples import Examples, ExampleSource
from .data.partition import Partitioner
from .data.rows import Rows
from .data.schema import Schema
from .data.source import DataSource, natural_clients
from .data.table import Column, Table
from .data.tabular import TableSource
from .learning import LearningExperiment, SupervisedExperiment, default_table
from .local_run import LocalRun
from .metrics.metric import Line, Metric, Penalty, Plot, write_plots
from .models.model import Model
from .registry import find
from .settings import FilePath, Plugin, PluginName, Settings
from .stages import StagedClients, StagedServer
from .strategy import ServerOptimizer, Strategy
from .tasks import Classification, Multilabel, Regression, Task
from .train import Train
from .transform import Aggregate, Aggregator, Attack, Compression, Sampler, Scene, Turn, Uploads
from .updates import Metrics, Reply, Update
from .workload import (
    Call,
    Client,
    ClientHalf,
    Experiment,
    Federation,
    Node,
    Referee,
    ServerHalf,
    step,
)

__all__ = [
    "Aggregate",
    "Aggregator",
    "Attack",
    "Call",
    "Classification",
    "Client",
    "ClientHalf",
    "Column",
    "Compression",
    "DataSource",
    "Environment",
    "ExampleSource",
    "Examples",
    "Experiment",
    "Federation",
    "FilePath",
    "Groups",
    "InputError",
    "LearningExperiment",
    "Line",
    "LocalRun",
    "Metric",
    "Metrics",
    "Model",
    "Multilabel",
    "Node",
    "Partitioner",
    "Penalty",
    "Plot",
    "Plugin",
    "PluginName",
    "Referee",
    "Regression",
    "Reply",
    "Rows",
    "RunError",
    "Sampler",
    "Scene",
    "Schema",
    "ServerHalf",
    "ServerOptimizer",
    "Settings",
    "StagedClients",
    "StagedServer",
    "Strategy",
    "SupervisedExperiment",
    "Table",
    "TableSource",
    "Task",
    "Tensors",
    "Train",
    "Tree",
    "Turn",
    "Update",
    "Uploads",
    "agree_on_schema",
    "default_table",
    "find",
    "generator",
    "natural_clients",
    "read_bytes",
    "read_csv",
    "read_text",
    "seeded_torch",
    "step",
    "suggest",
    "write_plots",
]
