"""Turns one frame into at most one reply."""

from typing import Any

import anyio
import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import Interim
from arbormcp._core.call.replies import refuse, reply, too_large
from arbormcp._core.methods.routes import CUSTOM, UNKNOWN, Route
from arbormcp._native import BATCH, FAULT, NOTIFICATION, REQUEST
from arbormcp._wire import headers
from arbormcp._wire.ambient import current_call
from arbormcp._wire.errors import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    UNSUPPORTED_VERSION,
    RPCError,
)
from arbormcp._wire.messages import quoted
from arbormcp._wire.params import NO_META, PREFIX, Cancelled, Params
from arbormcp._wire.revisions import NEWEST_LEGACY, REVISIONS, STATELESS


async def dispatch(call: Call) -> bytes | None:
    """Raises nothing but cancellation."""
    engine = call.engine
    try:
        if call.kind != REQUEST:
            return await _other_frame(call)
        current_call.set(call)
        route = engine.routes.get(call.method) or (
            CUSTOM if call.method in engine.registry.methods else UNKNOWN
        )
        try:
            params = route.decode(call.body)
        except msgspec.DecodeError as error:
            _admit(call, route, _envelope_params(call))
            raise RPCError(INVALID_PARAMS, f"Invalid params: {error}") from None
        _admit(call, route, params)
        return reply(call, await route.serve(call, params))
    except Interim as interim:
        return reply(call, interim.result)
    except Exception as error:
        return refuse(call, error)


def _admit(call: Call, route: Route, params: Params) -> None:
    """Settle the request's revision. The order of the checks is the one that clients rely on."""
    peer = call.peer
    meta = call.meta = params.meta or NO_META
    if (
        meta.version is not None
        or meta.capabilities is not None
        or peer.claims_stateless
    ):
        if meta.version is None or meta.capabilities is None:
            raise RPCError(
                INVALID_PARAMS,
                f"_meta needs {PREFIX}protocolVersion and {PREFIX}clientCapabilities.",
            )
        if peer.raw_headers is not None:
            headers.check_request(
                peer.raw_headers, meta.version, call.method, params.subject()
            )
        if meta.version not in STATELESS:
            versions = {"supported": list(REVISIONS), "requested": meta.version}
            raise RPCError(
                UNSUPPORTED_VERSION,
                f"Unsupported protocol version {quoted(meta.version)}.",
                versions,
            )
        call.revision = STATELESS[meta.version]
        exists = route.stateless
    else:
        revision = peer.revision
        if revision is None and not route.early and route is not UNKNOWN:
            raise RPCError(
                INVALID_PARAMS,
                f"Send initialize first, or put {PREFIX}protocolVersion in _meta.",
            )
        call.revision = revision or NEWEST_LEGACY
        exists = route.legacy
    call.accepted = True
    if not exists:
        raise RPCError(METHOD_NOT_FOUND, f"Method not found: {quoted(call.method)}.")


def _envelope_params(call: Call) -> Params:
    try:
        return UNKNOWN.decode(call.body)
    except msgspec.DecodeError as error:
        raise RPCError(INVALID_PARAMS, f"Invalid params: {error}") from None


async def _other_frame(call: Call) -> bytes | None:
    engine, peer = call.engine, call.peer
    if call.kind == FAULT:
        raise RPCError(call.body, call.method)
    if call.kind == BATCH:
        return await _batch(call)
    if peer.key is None:
        return None
    if call.kind != NOTIFICATION:
        await engine.broadcasts.emit(
            "answer",
            peer.key,
            call.id,
            call.kind,
            call.body.decode(),
            shared=peer.remote,
        )
    elif call.method == "notifications/cancelled":
        try:
            cancelled = msgspec.json.decode(call.body, type=Cancelled)
        except msgspec.DecodeError:
            return None
        await engine.broadcasts.emit(
            "cancel", peer.key, cancelled.request_id, shared=peer.remote
        )
    elif (
        call.method == "notifications/initialized"
        and peer.session
        and peer.streams
        and not peer.remote
    ):
        engine.spawn(engine.subscriptions.follow(peer, peer.session))
    return None


async def _batch(call: Call) -> bytes | None:
    engine, peer = call.engine, call.peer
    revision = peer.revision
    if revision is None or not revision.batches:
        raise RPCError(
            INVALID_REQUEST,
            "Only 2025-03-26 has batches. Send each message on its own.",
        )
    replies: list[Any] = [None] * len(call.body)
    size = 0

    async def serve(index: int, member: Call) -> None:
        nonlocal size
        if member.kind == REQUEST and member.method == "initialize":
            answer: bytes | None = refuse(
                member, RPCError(INVALID_REQUEST, "initialize cannot be in a batch.")
            )
        else:
            answer = await engine.respond(member)
        size += len(answer or b"")
        replies[index] = (
            too_large(member, size)
            if answer and size > engine.limits.max_result_bytes
            else answer
        )

    async with anyio.create_task_group() as members:
        for index, frame in enumerate(call.body):
            members.start_soon(serve, index, Call(engine, peer, frame))
    return b"[%b]" % b",".join(filter(None, replies)) if any(replies) else None
