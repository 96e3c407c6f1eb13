"""Flower's SuperLink, whose polls wait until there is something to hand out.

A poll waits as a coroutine, and takes no thread. Flower's own checks of a node's signature and of
a ServerApp's token stand before every route here.
"""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request
from flwr.proto import fleet_pb2, run_pb2, runtime_pb2
from flwr.supercore.constant import TASK_TOKEN_HEADER
from flwr.supercore.dependencies.task import authenticate_task
from flwr.supercore.protobuf.routing import ProtobufRoute
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.superlink.main import create_app
from flwr.superlink.servicer.fleet import fleet_handlers

from .messages import AWAIT_REPLIES
from .state import State

HOLD_NODE_S = 10.0  # a node gives up on a call after 30
HOLD_SERVERAPP_S = 1.0  # it then looks who is still online, and at its deadline
SIGNED_PATHS = "/v1/fleet/", "/v1/runtime/"
"""Calls that need a node's key or a ServerApp's token. Flower asks nothing of the others."""


async def _itself(request: Request) -> Request:
    return request


Http = Annotated[Request, Depends(_itself)]  # a route has one plain `Request`, and Flower takes it


def superlink_app(state: State) -> FastAPI:
    app = create_app()
    app.state.linkstate_factory.state_instance = state
    app.state.enable_supernode_auth = True
    app.state.superexec_auth_secret = secrets.token_bytes(32)  # so that nobody can claim a run
    PROTOBUF_REQUEST_TYPES["POST", AWAIT_REPLIES] = runtime_pb2.PullAppMessagesRequest
    routes, router = _Routes(state), APIRouter(route_class=ProtobufRoute)
    for path, route in {
        "/v1/fleet/pull-messages": routes.pull_request,
        "/v1/fleet/push-messages": routes.push_reply,
        "/v1/fleet/get-run": routes.get_run,
        AWAIT_REPLIES: routes.await_replies,
    }.items():
        router.add_api_route(path, route, methods=["POST"])
    app.router.routes[:0] = router.routes  # the first that matches is taken
    return app


class _Routes:
    def __init__(self, state: State) -> None:
        self._state, self._waiters = state, _Waiters()
        state.on_message = self._waiters.wake

    async def pull_request(self, http: Http) -> fleet_pb2.PullMessagesResponse:
        node = http.state.protobuf_request.node.node_id
        self._state.polled(node)
        found = await self._waiters.wait(node, lambda: self._state.next_request(node), HOLD_NODE_S)
        if found is None:
            return fleet_pb2.PullMessagesResponse()
        header, tree = found
        return fleet_pb2.PullMessagesResponse(messages_list=[header], message_object_trees=[tree])

    async def push_reply(self, http: Http) -> fleet_pb2.PushMessagesResponse:
        """A node can only answer what it was asked. Anything else, a late reply too, is dropped."""
        request = http.state.protobuf_request
        keys = [header.metadata.reply_to_message_id for header in request.messages_list]
        if len(keys) != 1 or not self._state.is_awaited(keys[0], request.node.node_id):
            return fleet_pb2.PushMessagesResponse()
        try:
            return fleet_handlers.push_messages(request, self._state)
        finally:
            if keys[0] not in self._state.message_ins_id_to_message_res_id:
                self._state.forget(keys)  # Flower has rejected the reply, and would the next

    async def get_run(self, http: Http) -> run_pb2.GetRunResponse:
        """A site asks for run 0 to learn whether its key is known, which is no error."""
        request = http.state.protobuf_request
        if not request.run_id:
            return run_pb2.GetRunResponse()
        return fleet_handlers.get_run(request, self._state)

    async def await_replies(self, http: Http) -> runtime_pb2.PullAppMessagesResponse:
        state, keys = self._state, list(dict.fromkeys(http.state.protobuf_request.message_ids))
        run = authenticate_task(http, http.headers.get(TASK_TOKEN_HEADER), state).run_id
        state.keep_only(run, keys)
        await self._waiters.wait(
            state.get_node_id(), lambda: all(map(state.is_settled, keys)), HOLD_SERVERAPP_S
        )
        replies = [state.take_reply(run, key) for key in keys if state.is_settled(key)]
        return runtime_pb2.PullAppMessagesResponse(
            messages_list=[header for header, _ in replies],
            message_object_trees=[tree for _, tree in replies],
        )


class _Waiters:
    """The polls that are waiting, by the node whose messages they wait for."""

    def __init__(self) -> None:
        self._events: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._loop: asyncio.AbstractEventLoop | None = None

    async def wait(self, node: int, look: Callable[[], Any], seconds: float) -> Any:
        """The first true result of `look`, or None when the time is up."""
        self._loop = asyncio.get_running_loop()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (found := look()):
                    await self._events[node].wait()
                return found
        return None

    def wake(self, node: int | None) -> None:
        """From any thread."""
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._wake, node)

    def _wake(self, node: int | None) -> None:
        for one in list(self._events) if node is None else [node]:
            if event := self._events.pop(one, None):
                event.set()
