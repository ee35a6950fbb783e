"""The table of the protocol's methods, and the step from a frame to its reply."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import anyio
import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import InterimResult
from arbormcp._core.call.replies import refuse, reply, too_large_reply
from arbormcp._core.methods import handshake
from arbormcp._core.methods.catalog import Catalog
from arbormcp._core.methods.extension import MethodHandler, method_handler
from arbormcp._core.methods.handlers import (
    call_method,
    complete,
    get_prompt,
    read_resource,
)
from arbormcp._core.methods.handshake import ping
from arbormcp._core.methods.listings import Listings
from arbormcp._core.methods.subscriptions import Subscriptions
from arbormcp._core.methods.tools import call_tool
from arbormcp._native import BATCH, FAULT, NOTIFICATION, REQUEST
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._wire import headers, params
from arbormcp._wire.ambient import current_call
from arbormcp._wire.errors import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    UNSUPPORTED_VERSION,
    RPCError,
)
from arbormcp._wire.listings import LISTINGS
from arbormcp._wire.messages import quoted
from arbormcp._wire.params import NO_META, PREFIX, Cancelled, Params
from arbormcp._wire.revisions import NEWEST_LEGACY, REVISIONS, STATELESS

_CUSTOM = method_handler(call_method, early=True)
_UNKNOWN = method_handler(ping, stateless=False, legacy=False)


class Dispatcher:
    """Settles each request's revision, and hands it to its method's handler."""

    def __init__(
        self,
        methods: Mapping[str, MethodHandler],
        install_for_method: Callable[[str], None],
        broadcasts: Broadcasts,
        respond: Callable[[Call], Awaitable[bytes | None]],
        on_initialized: Callable[[Call], None],
    ) -> None:
        self._methods = methods
        self._install_for_method = install_for_method
        self._broadcasts = broadcasts
        self._respond = respond
        self._on_initialized = on_initialized

    async def dispatch(self, call: Call) -> bytes | None:
        """Raises nothing but cancellation."""
        try:
            if call.kind != REQUEST:
                return await self._other_frame(call)
            current_call.set(call)
            found = self._methods.get(call.method) or self._unlisted(call)
            try:
                params = found.decode(call.body)
            except msgspec.DecodeError as error:
                # A wrong version or method is the more useful thing to hear.
                _settle_revision(call, found, _envelope_params(call))
                raise RPCError(INVALID_PARAMS, f"Invalid params: {error}") from None
            _settle_revision(call, found, params)
            return reply(call, await found.serve(call, params), found.any_size)
        except InterimResult as interim:
            return reply(call, interim.result)
        except Exception as error:
            return refuse(call, error)

    def _unlisted(self, call: Call) -> MethodHandler:
        self._install_for_method(call.method)
        if found := self._methods.get(call.method):
            return found
        if call.method in call.services.node.registry.methods:
            return _CUSTOM
        return _UNKNOWN

    async def _other_frame(self, call: Call) -> bytes | None:
        peer, emit = call.peer, self._broadcasts.emit
        if call.kind == FAULT:
            raise RPCError(call.body, call.method)
        if call.kind == BATCH:
            return await self._batch(call)
        if peer.key is None:
            return None
        if call.kind != NOTIFICATION:
            answer = call.id, call.kind, call.body.decode()
            await emit("answer", peer.key, *answer, shared=peer.remote)
        elif call.method == "notifications/cancelled":
            try:
                cancelled = msgspec.json.decode(call.body, type=Cancelled)
            except msgspec.DecodeError:
                return None
            await emit("cancel", peer.key, cancelled.request_id, shared=peer.remote)
        elif call.method == "notifications/initialized":
            self._on_initialized(call)
        return None

    async def _batch(self, call: Call) -> bytes | None:
        revision = call.peer.revision
        if revision is None or not revision.batches:
            message = "Only 2025-03-26 has batches. Send each message on its own."
            raise RPCError(INVALID_REQUEST, message)
        replies: list[bytes | None] = [None] * len(call.body)
        size = 0

        async def serve(index: int, member: Call) -> None:
            nonlocal size
            answer: bytes | None
            if member.kind == REQUEST and member.method == "initialize":
                error = RPCError(INVALID_REQUEST, "initialize cannot be in a batch.")
                answer = refuse(member, error)
            else:
                answer = await self._respond(member)
            size += len(answer or b"")
            if answer and size > call.services.limits.max_result_bytes:
                answer = too_large_reply(member, size)
            replies[index] = answer

        async with anyio.create_task_group() as members:
            for index, frame in enumerate(call.body):
                members.start_soon(serve, index, Call(call.services, call.peer, frame))
        if not any(replies):
            return None
        return b"[%b]" % b",".join(filter(None, replies))


def _settle_revision(call: Call, found: MethodHandler, params: Params) -> None:
    """Clients rely on the order of these checks."""
    peer = call.peer
    meta = call.meta = params.meta or NO_META
    if meta.version is None and meta.capabilities is None and not peer.claims_stateless:
        revision = peer.revision
        if revision is None and not found.early and found is not _UNKNOWN:
            message = f"Send initialize first, or put {PREFIX}protocolVersion in _meta."
            raise RPCError(INVALID_PARAMS, message)
        call.revision = revision or NEWEST_LEGACY
        exists = found.legacy
    else:
        if meta.version is None or meta.capabilities is None:
            raise RPCError(
                INVALID_PARAMS,
                f"_meta needs {PREFIX}protocolVersion and {PREFIX}clientCapabilities.",
            )
        if peer.raw_headers is not None:
            subject = params.subject()
            headers.check_request(peer.raw_headers, meta.version, call.method, subject)
        if meta.version not in STATELESS:
            raise _unsupported(meta.version)
        call.revision = STATELESS[meta.version]
        exists = found.stateless
    call.accepted = True
    if not exists:
        raise RPCError(METHOD_NOT_FOUND, f"Method not found: {quoted(call.method)}.")


def _unsupported(version: str) -> RPCError:
    message = f"Unsupported protocol version {quoted(version)}."
    versions = {"supported": list(REVISIONS), "requested": version}
    return RPCError(UNSUPPORTED_VERSION, message, versions)


def _envelope_params(call: Call) -> Params:
    try:
        return _UNKNOWN.decode(call.body)
    except msgspec.DecodeError as error:
        raise RPCError(INVALID_PARAMS, f"Invalid params: {error}") from None


def core_methods(
    catalog: Catalog, listings: Listings, subscriptions: Subscriptions
) -> dict[str, MethodHandler]:
    """Extensions add to the result."""
    modern_only = partial(method_handler, legacy=False)
    legacy_only = partial(method_handler, stateless=False)
    methods = {
        "tools/call": method_handler(partial(call_tool, catalog), params.Named),
        "prompts/get": method_handler(partial(get_prompt, catalog), params.Named),
        "resources/read": method_handler(
            partial(read_resource, catalog), params.Located
        ),
        "completion/complete": method_handler(
            partial(complete, catalog), params.Complete
        ),
        "server/discover": modern_only(partial(handshake.discover, catalog)),
        "subscriptions/listen": modern_only(subscriptions.listen, params.Listen),
        "initialize": legacy_only(
            partial(handshake.initialize, catalog), params.Initialize, early=True
        ),
        "ping": legacy_only(handshake.ping, early=True),
        "logging/setLevel": legacy_only(handshake.set_level, params.SetLevel),
        "resources/subscribe": legacy_only(subscriptions.subscribe, params.Located),
        "resources/unsubscribe": legacy_only(subscriptions.unsubscribe, params.Located),
    }
    for kind, method, *_ in LISTINGS.values():
        methods[method] = method_handler(partial(listings.page, kind), params.Listing)
    return methods
