"""The ClientApp of an engine's worker, which runs the user's ClientApp for many nodes."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Context, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp

from fedlab.base.errors import InputError
from fedlab.base.process import choose_device, tune_process
from fedlab.base.randomness import key, seeded_globals
from fedlab.protocol import wire
from fedlab.protocol.engine import Store
from fedlab.workloads.flower_app import Project

from . import runtime
from .envelope import enclose, enclosed
from .modules import AppModules, described


def host_app(store: Store) -> ClientApp:
    """The nodes' states travel with their messages, so a worker keeps nothing in the store."""
    app = ClientApp()
    hosts: list[Host] = []

    @app.train("exchange")
    def serve(envelope: Message, context: Context) -> Message:
        request = wire.read(envelope)
        try:
            if not hosts:
                hosts.append(Host(json.loads(request["run"]["config"])))
        except InputError as error:
            return wire.refusal(wire.BAD_INPUT, str(error), envelope)
        return hosts[0].serve(request["body"], envelope)

    return app


class Host:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, folder = settings, settings["folder"]
        if not Path(folder).is_dir():
            raise InputError(f"a worker lacks {folder}. Put the app there on every machine.")
        runtime.turn_telemetry_off()
        tune_process(settings["threads"])
        choose_device("auto")  # so that a GPU is seeded too
        self._modules = AppModules(folder)
        with self._modules.active(), seeded_globals(settings["seed"], "clientapp"):
            self._app = self._modules.load(Project.read(folder).clientapp, ClientApp)

    def serve(self, headers: list[dict[str, Any]], envelope: Message) -> Message:
        """The reply lists an error or None for each message, and encloses contents and states."""
        given = enclosed(envelope)
        errors: list[list[Any] | None] = []
        raised = []
        parts = wire.reply(None, envelope)
        # The server may share this process, and gets its generators back as it left them.
        with self._modules.active(), seeded_globals(self._settings["seed"], "clientapp"):
            for place, header in enumerate(headers):
                metadata = Metadata(**header["metadata"])
                message = Message(content=given[f"content{place}"], metadata=metadata)  # type: ignore[call-overload]
                context = self._context(metadata.dst_node_id, given[f"state{place}"])
                try:
                    reply = self._call(message, context, header["number"])
                except (Exception, SystemExit) as error:  # as under Flower, the state is not kept
                    errors.append([runtime.CLIENT_RAISED, described(error)])
                    raised.append(place)
                    continue
                enclose(parts, f"state{place}", context.state)
                if reply.has_error():
                    errors.append([reply.error.code, reply.error.reason])
                else:
                    errors.append(None)
                    enclose(parts, f"content{place}", reply.content)
        parts.content.update(wire.reply({"errors": errors, "raised": raised}, envelope).content)
        return parts

    def _context(self, node: int, state: RecordDict) -> Context:
        node_config = {
            "partition-id": runtime.partition_of(node),
            "num-partitions": self._settings["clients"]["count"],
        }
        return Context(runtime.RUN_ID, node, node_config, state, dict(self._settings["app"]))

    def _call(self, message: Message, context: Context, number: int) -> Message:
        _seed_globals(self._settings["seed"], context.node_id, number)
        reply = self._app(message, context)
        if not isinstance(reply, Message) or not reply.metadata.reply_to_message_id:
            raise TypeError(
                f"the ClientApp's {message.metadata.message_type} function must return "
                "Message(content, reply_to=message)"
            )
        if context.run_config != self._settings["app"]:
            raise ValueError("Flower does not let a ClientApp change context.run_config")
        return reply


def _seed_globals(seed: int, node: int, number: int) -> None:
    """For a node's nth message. To save and restore the generators too would slow small clients."""
    random.seed(key(seed, "message-python", node, number))
    np.random.seed(divmod(key(seed, "message-numpy", node, number), 2**32))
    torch.default_generator.manual_seed(key(seed, "message", node, number))
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key(seed, "message", node, number))
