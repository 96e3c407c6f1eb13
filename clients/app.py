"""The ClientApp. Every node runs it, whatever the workload and the grid."""

import json
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedlab.base.process import tune_process
from fedlab.core import InputError, Node, SiteRule, Tree
from fedlab.protocol import wire
from fedlab.protocol.config import validate
from fedlab.protocol.disclosure import Disclosure
from fedlab.protocol.engine import LostState, Store
from fedlab.protocol.run_folder import is_disk_full

from .host import Host
from .site.gate import told_error
from .site.serving import Site
from .store import DiskStore

Serving = AbstractContextManager[Host]


class Hosts:
    """Keeps the current run's host, with its data, between the messages that one process gets."""

    def __init__(self, store: Store | None = None) -> None:
        self._store, self._site = store, Site()
        self._current: tuple[tuple[str, str], Host] | None = None

    def __call__(self, request: Tree, context: Context) -> Serving:
        if _is_site(context):
            return self._site.serving(request, context)
        if not _is_simulated(context):
            raise SiteRule("a real node must be started with `fedlab deploy node`.")
        run = request["run"]
        key = run["config"], run["folder"]
        if self._current is None or self._current[0] != key:
            experiment = validate(json.loads(run["config"]))
            tune_process(experiment.threads)
            store = self._store or DiskStore(Path(run["folder"]))
            node = Node(context.node_config, simulated=True, resumes_release_1="release" in run)
            self._current = key, Host(experiment, node, store)
        return nullcontext(self._current[1])


def client_app(hosts: Callable[[Tree, Context], Serving]) -> ClientApp:
    app = ClientApp()

    @app.query("describe")
    @app.query("prepare")
    @app.train("exchange")
    def serve(message: Message, context: Context) -> Message:
        answer: Tree = None
        try:
            request = wire.read(message)
            with hosts(request, context) as host:
                if message.metadata.message_type == wire.EXCHANGE:
                    answer = host.exchange(request["body"])
                elif message.metadata.message_type == wire.PREPARE:
                    host.prepare(**request["body"])
                else:
                    answer = _describe(host, context)
        except Exception as error:
            return wire.refusal(*_explain(error, context), message)
        return wire.reply({"body": answer, "notes": host.take_notes()}, message)

    return app


def engine_app(store: Store) -> ClientApp:
    """The app of a node that one of fedlab's engines runs."""
    return client_app(Hosts(store))


_process_hosts = Hosts()


def process_host(request: Tree, context: Context) -> Serving:
    # A module-level function: Flower's simulation pickles the app anew for every message.
    return _process_hosts(request, context)


def _describe(host: Host, context: Context) -> Tree:
    # Simulated nodes share a process, and with it a host. A site's number is its place in the run.
    config = context.node_config if host.node.simulated else host.node.config
    index, nodes = (int(config[key]) for key in ("partition-id", "num-partitions"))
    description = host.describe(index, nodes) if index < host.experiment.population else None
    return {"index": index, "nodes": nodes, "description": description}


def _explain(error: Exception, context: Context) -> tuple[int, str]:
    if isinstance(error, LostState):
        return wire.LOST_STATE, str(error)
    if is_disk_full(error):
        return wire.DISK_FULL, "its disk is full"
    code = wire.BAD_INPUT if isinstance(error, InputError) else wire.NODE_FAILED
    if _is_site(context):
        return code, told_error(error, Disclosure.of(context.node_config))
    return code, str(error) if code == wire.BAD_INPUT else traceback.format_exc()


def _is_site(context: Context) -> bool:
    return "state" in context.node_config


def _is_simulated(context: Context) -> bool:
    """From the node's configuration or its own process, and never from a message."""
    ray = sys.modules.get("ray")
    in_flowers_simulation = ray is not None and ray.is_initialized()
    return context.node_config.get("simulation", in_flowers_simulation) is True
