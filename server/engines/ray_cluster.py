"""Starts Ray quietly, or joins a cluster, and shares its resources among the workers.

This is the one module that uses Ray's private API.
"""

import importlib.util
import logging
import math
import os
import socket
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any
from unittest.mock import patch

from fedlab.core import Experiment, InputError

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # a worker that has no GPU sees none
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_OBJECT_STORE_BYTES = 2 << 30  # messages only pass through it
_ANSWER_S = 20


@contextmanager
def connected(experiment: Experiment, workers: int | None) -> Iterator[Any]:
    """The `ray` module, initialized. A session that the user opened is used and left open."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("the ray engine needs Ray, which Flower does not offer for this Python.")
    with patch.dict(os.environ, _QUIET), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
        import ray

        if ray.is_initialized():
            yield ray
            return
        try:
            if experiment.ray_address:
                _join(ray, experiment.ray_address)
            else:
                _start(ray, experiment, workers)
            yield ray
        finally:
            ray.shutdown()


def _start(ray: Any, experiment: Experiment, workers: int | None) -> None:
    from ray._private import node, ray_constants

    cpus = max(
        (workers or 0) * experiment.threads, len(os.sched_getaffinity(0)), experiment.threads
    )
    variables = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),  # noqa: PTH100
    }
    with ExitStack() as stack:
        # Without cluster support, Ray binds to loopback and looks up no outward address.
        stack.enter_context(patch.dict(os.environ, variables))
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # The API server asks the cloud metadata address, even with usage reports off.
        stack.enter_context(patch.object(node.Node, "start_api_server", lambda *_, **__: None))
        ray.init(
            address="local",
            num_cpus=cpus,
            object_store_memory=min(_OBJECT_STORE_BYTES, _memory_bytes() // 8),
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def _join(ray: Any, address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto":
        try:  # Ray itself would retry for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"ray_address: no cluster answers at '{address}' ({error}). "
                "Give the HOST:PORT of its head node."
            ) from None
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise InputError(f"ray_address: {error}") from None


def breakdown(ray: Any, workers: int, each: Mapping[str, float]) -> str | None:
    """Why the cluster can no longer run these workers, if it cannot."""
    from ray._private import worker

    own: Any = worker._global_node
    ended = dict(own.dead_processes()) if own else {}
    for name in ("raylet", "gcs_server"):
        if name in ended:
            return f"its {name} process has ended"
    answers: SimpleQueue[list[dict[str, Any]]] = SimpleQueue()

    def ask() -> None:
        with suppress(Exception):  # which counts as no answer
            answers.put(ray.nodes())

    Thread(target=ask, daemon=True).start()
    try:
        nodes = answers.get(timeout=_ANSWER_S)
    except Empty:
        return f"the head node did not answer within {_ANSWER_S} s"
    alive = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    if len(alive) == len(nodes):
        return None
    if ray.get_runtime_context().get_node_id() not in alive:
        return "it is the one that this process is connected to"
    needs = {"CPU": each["num_cpus"], "GPU": each["num_gpus"]}
    room = sum(
        min(math.floor(has.get(kind, 0) / need + 1e-9) for kind, need in needs.items() if need)
        for has in alive.values()
    )
    return f"the others have room for {room} of the {workers} workers" if room < workers else None


def _memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def share_out(
    experiment: Experiment, workers: int | None, available: Mapping[str, float]
) -> tuple[int, dict[str, float]]:
    """The number of workers, and what each asks Ray for. Ray would wait for ever for too much."""
    cpus, asked = int(available.get("CPU", 0)), experiment.gpus_per_worker
    gpus = 0 if experiment.device == "cpu" else int(available.get("GPU", 0))
    if not gpus and (experiment.device == "cuda" or asked):
        key = "gpus_per_worker" if asked else "device"
        why = 'device is "cpu"' if experiment.device == "cpu" else "Ray finds no GPU"
        raise InputError(f"{key} asks for a GPU, but {why}. Remove {key}.")
    fitting = gpus * math.floor(1 / asked + 1e-9) if asked else None
    if workers is None:
        one_per_gpu = gpus if asked is None else fitting
        workers = max(
            1, min(one_per_gpu or cpus, cpus // experiment.threads, experiment.population)
        )
    if workers * experiment.threads > cpus:
        raise InputError(
            f"{workers} workers of {experiment.threads} threads need more than the {cpus} CPUs "
            "of the cluster. Lower --workers."
        )
    if fitting is not None and workers > fitting:
        raise InputError(
            f"{gpus} GPUs hold {fitting} workers at gpus_per_worker={asked}, "
            f"not {workers}. Lower one of them."
        )
    if asked is None:
        asked = math.floor(1e4 / math.ceil(workers / gpus)) / 1e4 if gpus else 0
    return workers, {"num_cpus": experiment.threads, "num_gpus": asked}
