"""What an app expects of Flower's runtime. Only this module here uses Flower's private API."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NoReturn, Protocol
from unittest.mock import patch

from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.common import Code
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.compat.common import recorddict_compat as compat
from flwr.server import server as legacy
from flwr.server.client_manager import SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp.strategy import Strategy, strategy_utils
from flwr.supercore.logger import console_handler
from flwr.supercore.run import Run
from flwr.supercore.run import RunNotRunningException as RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity

from fedlab.base.errors import RunError

RUN_ID = 1
CLIENT_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
_FIRST_NODE_ID = SUPERLINK_NODE_ID + 1
_FOR_EVER_S = 86400  # the default patience of Flower's client manager


class Listener(Protocol):
    """Gets what a strategy works out on the server, and no message shows."""

    def server_metrics(self, metrics: Mapping[str, Any]) -> None: ...

    def final_arrays(self, arrays: ArrayRecord) -> None: ...


def node_ids(count: int) -> range:
    return range(_FIRST_NODE_ID, _FIRST_NODE_ID + count)


def partition_of(node: int) -> int:
    return node - _FIRST_NODE_ID


def new_run(config: Mapping[str, Any]) -> Run:
    run = Run.create_empty(RUN_ID)
    run.override_config = dict(config)
    return run


def server_context(config: Mapping[str, Any]) -> Context:
    return Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), dict(config))


def identify(message: Message, message_id: str) -> None:
    vars(message.metadata)["_message_id"] = message_id


def turn_telemetry_off() -> None:
    """For the rest of the process, since Flower sends its events later, from a thread."""
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    for name in ("flwr.supercore.telemetry", "flwr_datasets.common.telemetry"):
        if name in sys.modules:  # it has read the variable already
            vars(sys.modules[name])["FLWR_TELEMETRY_ENABLED"] = "0"


@contextmanager
def serving(listener: Listener, nodes: int, quiet: bool) -> Iterator[None]:
    """Flower as a ServerApp needs it, until the run ends."""

    def too_few(*_: object) -> NoReturn:
        raise RunError(
            f"the app's strategy waits for more than the {nodes} nodes of this run. "
            "Raise clients.count."
        )

    def wait_for(manager: Any, num_clients: int, timeout: int = _FOR_EVER_S) -> bool:
        enough = manager.num_available() >= num_clients
        return too_few() if not enough and timeout >= _FOR_EVER_S else enough

    replacements = [
        (TaskIdentity, "_task_id", 1),
        (TaskIdentity, "_run_id", RUN_ID),
        (TaskIdentity, "_node_id", SUPERLINK_NODE_ID),
        (console_handler, "level", logging.ERROR if quiet else console_handler.level),
        # All nodes are there from the start, so whoever waits for one would wait for ever.
        (strategy_utils, "sleep", too_few),
        (SimpleClientManager, "wait_for", wait_for),
        (Strategy, "start", _listening_start(Strategy.start, listener)),
        (legacy.Server, "fit", _listening_fit(legacy.Server.fit, listener)),
        (legacy, "fit_clients", _in_one_exchange(legacy.fit_clients, "train", "fit")),
        (
            legacy,
            "evaluate_clients",
            _in_one_exchange(legacy.evaluate_clients, "evaluate", "evaluate"),
        ),
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value))
        yield


def _listening_start(start: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    def evaluate(own: Callable[..., Any], round: int, arrays: ArrayRecord) -> Any:
        metrics = own(round, arrays)
        if round and metrics:
            listener.server_metrics(metrics)
        return metrics

    @wraps(start)
    def listening(*args: Any, **options: Any) -> Any:
        call = inspect.signature(start).bind(*args, **options)
        if own := call.arguments.get("evaluate_fn"):
            call.arguments["evaluate_fn"] = partial(evaluate, own)
        result = start(*call.args, **call.kwargs)
        listener.final_arrays(result.arrays)
        return result

    return listening


def _listening_fit(fit: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    def evaluate(own: Callable[..., Any], server_round: int, parameters: Any) -> Any:
        scores = own(server_round, parameters=parameters)
        if server_round and scores:
            listener.server_metrics({**scores[1], "loss": scores[0]})
        return scores

    @wraps(fit)
    def listening(server: Any, *args: Any, **options: Any) -> Any:
        with patch.object(server.strategy, "evaluate", partial(evaluate, server.strategy.evaluate)):
            result = fit(server, *args, **options)
        listener.final_arrays(compat.parameters_to_arrayrecord(server.parameters, keep_input=True))
        return result

    return listening


def _in_one_exchange(threaded: Callable[..., Any], kind: str, step: str) -> Callable[..., Any]:
    """The legacy server calls each client from a thread, and adds the results in any order."""
    write = getattr(compat, f"{step}ins_to_recorddict")
    read = getattr(compat, f"recorddict_to_{step}res")
    read = partial(read, keep_input=False) if step == "fit" else read

    def ordered(
        client_instructions: list[Any], max_workers: Any, timeout: float | None, group_id: int
    ) -> Any:
        if {type(proxy) for proxy, _ in client_instructions} != {GridClientProxy}:
            return threaded(client_instructions, max_workers, timeout, group_id)
        messages = [
            Message(write(ins, True), proxy.node_id, kind, ttl=timeout, group_id=str(group_id))
            for proxy, ins in client_instructions
        ]
        replies = client_instructions[0][0].grid.send_and_receive(messages)
        results: list[Any] = []
        failures: list[Any] = []
        for (proxy, _), reply in zip(client_instructions, replies, strict=True):
            if reply.has_error():
                failures.append(ValueError(reply.error.reason))
                continue
            try:
                result = read(reply.content)
            except (KeyError, TypeError, ValueError) as error:  # not a legacy client's reply
                failures.append(error)
                continue
            (results if result.status.code == Code.OK else failures).append((proxy, result))
        return results, failures

    return ordered
