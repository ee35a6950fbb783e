"""Carries one request to its server and back, through its questions and tasks.

A question for a stateless caller ends a run of the handler in `forwarding`, and the
next run finds a bookmark from which it goes on:

    state   the `requestState` of a stateless server, to be sent back to it
    from    with it, the `Upstream` that gave it, in case a reload replaces that one
    handle  a call that `suspended_calls` holds open, in the worker that began it
    task    the id of the server's task, which our own task follows
    wait    the same for a call that was handed over: its result's `arbormcp/task`
    visits  how many pages the user was asked to open, before the call is sent

With a store, our own task keeps its `task` or `wait` there. After a restart the handler
then runs again in another process, and follows the same task of the server's.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio
import msgspec
from msgspec import Raw

from arbormcp._client.call_rounds import IDLE_ROUND_SECONDS
from arbormcp._client.connection import Connection
from arbormcp._client.errors import ConnectionFailed, call_has_begun, not_mcp
from arbormcp._client.messages import NO_HANDLERS, Handlers
from arbormcp._client.task_polling import (
    CANCEL_SECONDS,
    TaskCancelled,
    TaskPoller,
    follow_hand_over,
)
from arbormcp._core.call.asking import opens_pages
from arbormcp._core.call.call import Call
from arbormcp._core.call.notifications import log_threshold, send_log, send_progress
from arbormcp._core.call.questions import MAX_ROUNDS, RerunHandler
from arbormcp._loops.tasks import background
from arbormcp._support.accounts import CONNECT_ACCOUNT_SECONDS
from arbormcp._support.caller_values import NotConnected
from arbormcp._wire.ambient import around_requests
from arbormcp._wire.errors import (
    INTERNAL_ERROR,
    INVALID_REQUEST,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import Json, params_to_wait
from arbormcp._wire.params import (
    DECLARATIONS,
    KEEPS_ID_META,
    SEVERITY,
    TASK_META,
    Complete,
    Located,
    Resumable,
)
from arbormcp._wire.revisions import NEWEST_LEGACY

from . import questions
from .payloads import Members, member, members_of
from .supervision import PooledConnection, is_known_person
from .suspended_calls import (
    NotificationHandlers,
    OpenCall,
    Send,
    Suspended,
    SuspendedCalls,
)
from .upstream import CallQuota, Credentials, NoRoom, Upstream

OnQuestion = Callable[[str, Json], Awaitable[Json]]

_COMPLETE = b'"complete"'
_CANNOT_ANSWER = frozenset(["tasks"])


class Facilities(NamedTuple):
    """What the forwarders of all servers share."""

    suspended: SuspendedCalls
    quota: CallQuota
    rewrite_link: Callable[[Call, Upstream, str], str]
    announce_lists: Callable[[str], None]  # To the principal with this id.
    draining: Mapping[str, Upstream]


class Relay:
    """One run of a forwarding handler."""

    _pooled: PooledConnection
    _turns: anyio.Lock | None = None
    # Why a question of a session's server could not be put to the caller.
    _unasked: RPCError | None = None
    # Set once the rounds of a stateless child go on in a task of their own.
    _held: OpenCall | None = None

    def __init__(
        self,
        upstream: Upstream,
        facilities: Facilities,
        credentials: Credentials | None,
        call: Call,
        params: Json,
        arguments: Json | None,
    ) -> None:
        self._upstream = upstream
        self._credentials = credentials
        self._facilities = facilities
        self._call = call
        self._params = params
        self._arguments = arguments  # If it calls a tool.

    async def result(self) -> Members:
        """Raises `RerunHandler`, `ConnectionFailed`, `RPCError` or `ToolError`."""
        call, quota = self._call, self._facilities.quota
        bookmark, answers = questions.resumed(call)
        if "handle" in bookmark:  # It needs no connection of this worker.
            rejoin = self._facilities.suspended.rejoin
            step = await rejoin(bookmark["handle"], answers, self._handlers())
            return self._result_unless_suspended(step)
        if "visits" in bookmark:
            questions.check_visits(bookmark, answers)
        if asker := self._facilities.draining.get(bookmark.get("from", "")):
            self._upstream, self._credentials = asker, None
        if self._credentials is None and self._upstream.handshake is None:
            prepare = self._upstream.prepare_for
            self._credentials = await once_connected(call, bookmark, prepare)
        if "visits" in bookmark:
            bookmark, answers = {}, {}
        try:
            pooled = self._pooled = self._upstream.acquire(
                call, self._credentials, quota
            )
        except NoRoom as refusal:
            if not bookmark:
                raise
            raise ToolError(
                f"The call has begun, and cannot go on now. {refusal.cause}"
            ) from None
        try:
            if not bookmark:
                result = await self._begin(answers)
            else:
                pooled.note_retry()
                with call_has_begun():
                    result = await self._go_on(bookmark, answers)
            return await self._final(result) if "isError" in result else result
        finally:
            quota.give_back(pooled)
            pooled.release()

    async def _final(self, result: Members) -> Members:
        meta = member(result, "_meta", dict) if self._can_be_kept() else None
        if params_to_wait(meta) is None:
            return await self._follow_hand_over(result)
        assert meta is not None
        async with self._poller(meta[TASK_META]["id"]).cancelled_on_failure():
            await questions.keep(self._call, {"wait": meta[TASK_META]})
            return await self._follow_hand_over(result)

    def _can_be_kept(self) -> bool:
        """Whether another process could go on following the server's task."""
        call, detacher = self._call, self._call.services.detacher
        if call.background is None or detacher is None or not detacher.can_keep(call):
            return False
        connection = self._pooled.connection  # After a restart, there may be none yet.
        return connection is None or connection.handshake.has_tasks

    async def _follow_hand_over(self, result: Members) -> Members:
        return await follow_hand_over(
            result,
            lambda result: member(result, "_meta", dict),
            self._wait_for_task,
            may_recover=lambda: self._pooled.remote.url is not None,
        )

    async def _wait_for_task(self, params: Json) -> Members:
        self._params, self._arguments = params, None
        return await self._begin({})

    async def _begin(self, answers: Json) -> Members:
        call = self._call
        while True:
            connection = await self._pooled.ready()
            if (
                self._upstream.mount.contract is not None
                and self._arguments is not None
            ):
                # Only now, since the call may be what has started the server.
                tool = self._params["name"]
                self._upstream.check_contract(self._pooled, tool, self._arguments)
            if type(call.params) is Complete and _lacks_completions(connection):
                return {"completion": Raw(b'{"values":[]}')}
            try:
                if connection.revision.stateless:
                    return await self._in_rounds(None, answers)
                result = await self._in_session()
            except ConnectionFailed as error:
                # A child may exit by itself just as the request is on its way.
                if error.may_have_run or connection.exit_status != 0:
                    raise
                continue
            except RPCError as error:
                raise self._unasked or _for_caller(error, call, connection) from None
            # The server believed that it could ask, so it cannot name the cause itself.
            if self._unasked is not None and member(result, "isError", bool):
                raise self._unasked
            return result

    async def _go_on(self, bookmark: Json, answers: Json) -> Members:
        if "task" in bookmark:
            return await self._task_result(bookmark["task"])
        if "wait" in bookmark:  # The same result again, which `_final` follows.
            meta = msgspec.json.encode({TASK_META: bookmark["wait"]})
            return {"isError": Raw(b"true"), "_meta": Raw(meta)}
        if (await self._pooled.ready()).revision.stateless:
            return await self._in_rounds(bookmark.get("state"), answers)
        raise ToolError(
            f"The server {self._upstream.name!r} has changed since it asked. "
            "The call was not repeated."
        )

    # A stateless server

    async def _in_rounds(self, state: str | None, answers: Json) -> Members:
        call = self._call
        handlers = _handlers_for(call) if self._held is None else self._held.listeners
        capabilities = questions.declared_by(call)
        if self._can_be_kept():
            meta = {**self._params.get("_meta", {}), KEEPS_ID_META: True}
            self._params = {**self._params, "_meta": meta}
        for round in range(MAX_ROUNDS):
            params = self._params
            if state is not None:
                params = {**params, "requestState": state}
            if answers:
                params = {**params, "inputResponses": answers}
            send: Callable[..., Awaitable[bytes]] = self._pooled.request
            if call.background is not None and call.supports("tasks"):
                send = self._request_for_task
            try:
                body = await send(call, params, handlers, capabilities)
            except ConnectionFailed as error:
                error.may_have_run |= round > 0  # An earlier round has.
                raise
            result = members_of(body)
            if bytes(result.get("resultType", _COMPLETE)) == _COMPLETE:
                return result
            kind = member(result, "resultType", str)
            if kind == "task" and call.supports("tasks"):
                return await self._task_result(member(result, "taskId", str))
            if kind != "input_required" or not isinstance(call.params, Resumable):
                raise not_mcp(f"the type of its result is {str(kind)[:80]!r}")
            state = member(result, "requestState", str)
            asked = member(result, "inputRequests", dict)
            if asked and state is not None and self._retry_may_miss_the_child():
                return await self._hold(asked, state)
            answers = await self._answers(asked, state)
        raise ToolError(f"Gave up after {MAX_ROUNDS} rounds of questions.")

    async def _request_for_task(self, *request: Any) -> bytes:
        """Our own task has an id before the server's has, and may be cancelled between.

        To abandon the request would leave the server's task running. So a request that
        is young gets a moment to be answered, and the task that it names is cancelled.
        """
        young_until = anyio.current_time() + CANCEL_SECONDS
        answered, sending = anyio.Event(), anyio.CancelScope(shield=True)
        outcome: list[bytes | Exception] = []

        async def send() -> None:
            with sending:
                try:
                    outcome.append(await self._pooled.request(*request))
                except Exception as error:
                    outcome.append(error)
            answered.set()

        try:
            async with background() as group:
                group.start_soon(send)
                try:
                    await answered.wait()
                finally:
                    sending.deadline = young_until
        except BaseException:
            if outcome and isinstance(outcome[0], bytes):
                with suppress(ConnectionFailed):
                    if id := member(members_of(outcome[0]), "taskId", str):
                        await self._poller(id).cancel()
            raise
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def _retry_may_miss_the_child(self) -> bool:
        call = self._call
        if self._held is not None or call.can_ask_in_place or not call.peer.remote:
            return False
        is_child = self._pooled.remote.url is None
        return is_child and self._facilities.suspended.may_have_peers

    async def _hold(self, asked: Json, state: str) -> Members:
        """The rest of the call stays in this worker, wherever the retries arrive."""

        async def go_on(handlers: Handlers) -> bytes:
            with call_has_begun():
                result = await self._in_rounds(state, await self._ask_all(asked))
                return msgspec.json.encode(await self._final(result))

        self._held = OpenCall(self._call, self._pooled, self._fitted)
        return await self._in_own_task(self._held, go_on)

    async def _answers(self, asked: Json | None, state: str | None) -> Json:
        call = self._call
        if not asked:
            # To send the same request again would be to repeat the call.
            if state is None:
                raise not_mcp("it requires input, and says nothing of which")
            await anyio.sleep(IDLE_ROUND_SECONDS)
            return {}
        if call.can_ask_in_place or self._held is not None:
            return await self._ask_all(asked)
        raise self._suspend(
            self._fitted_all(asked), {"state": state, "from": self._upstream.instance}
        )

    def _fitted_all(self, asked: Json) -> dict[str, Json]:
        return {key: questions.fitted(self._call, one) for key, one in asked.items()}

    async def _ask_all(self, asked: Json) -> Json:
        if self._held is None:
            return await self._call.ask_in_place(self._fitted_all(asked))
        self._pooled.expect_retry(self._call.services.limits.answer_timeout)
        try:
            return await self._held.ask(self._fitted_all(asked))
        finally:
            self._pooled.note_retry()

    def _suspend(self, asked: dict[str, Json], bookmark: Json) -> RerunHandler:
        self._pooled.expect_retry(self._call.services.limits.answer_timeout)
        return questions.suspend(self._call, asked, bookmark)

    async def _task_result(self, id: str | None) -> Members:
        """The caller polls a task of our own meanwhile. So that task's principal,
        scopes, middleware and budget hold, and any worker can report on it."""
        if id is None:
            raise not_mcp("a task has no id")
        call = self._call
        detacher = call.services.detacher
        if self._held is None and detacher is not None and detacher.can_start(call):
            raise self._suspend({}, {"task": id})  # With no question, this detaches.
        poller = self._poller(id)
        if self._can_be_kept():
            async with poller.cancelled_on_failure():
                await questions.keep(call, {"task": id})
        try:
            return members_of(await poller.result_or_cancel())
        except TaskCancelled:
            name = self._upstream.name
            raise ToolError(f"The server {name!r} cancelled the task.") from None

    def _poller(self, id: str) -> TaskPoller:
        call, pooled = self._call, self._pooled

        async def send(method: str, params: Json) -> bytes:
            task = call.background
            if method == "tasks/cancel" and task is not None and task.will_run_again:
                return b"{}"  # Another process follows the server's task from here.
            connection = await pooled.ready()
            return await connection.request(
                method,
                params,
                capabilities=questions.declared_by(call) | DECLARATIONS["tasks"],
                timeout=call.services.limits.call_timeout,
            )

        is_url = pooled.remote.url is not None
        return TaskPoller(id, send, self._ask_all, may_recover=lambda: is_url)

    # A server with sessions

    async def _in_session(self) -> Members:
        call = self._call
        send = partial(self._pooled.request, call, self._params)
        if not isinstance(call.params, Resumable):
            return members_of(await send(NO_HANDLERS))
        if call.can_ask_in_place or not call.features() - _CANNOT_ANSWER:
            try:
                return members_of(await send(_handlers_for(call, self._ask)))
            finally:
                # An open question may be that of this client's other call, whose
                # answer could not arrive once this request has ended.
                if self._turns is not None and not call.stopped:
                    async with self._turns:
                        pass
        return await self._in_own_task(OpenCall(call, self._pooled, self._fitted), send)

    async def _in_own_task(self, open_call: OpenCall, send: Send) -> Members:
        suspended, around = self._facilities.suspended, around_requests.get()

        async def send_from_own_task(handlers: Handlers) -> bytes:
            around_requests.set(around)  # That task has none of this one's context.
            return await send(handlers)

        suspended.begin(open_call, send_from_own_task)
        step = await suspended.follow(open_call, self._handlers())
        return self._result_unless_suspended(step)

    def _result_unless_suspended(self, step: bytes | Suspended) -> Members:
        if isinstance(step, Suspended):
            raise questions.suspend(self._call, step.questions, {"handle": step.handle})
        return members_of(step)

    def _handlers(self) -> NotificationHandlers:
        handlers = _handlers_for(self._call)
        return NotificationHandlers(handlers.on_progress, handlers.on_log)

    def _fitted(self, question: Json) -> Json:
        if question["method"] == "roots/list" and not self._may_give_roots():
            message = "This session serves several users, so it has no roots."
            raise RPCError(INVALID_REQUEST, message)
        try:
            fitted = questions.fitted(self._call, question)
        except RPCError as error:
            self._unasked = error
            raise
        if self._pooled.remote.url is None and self._pooled.open_requests > 1:
            questions.mark_as_guessed(self._call, fitted)
        return fitted

    def _may_give_roots(self) -> bool:
        """A session's server keeps the roots, and uses them for every later call."""
        if self._call.peer.principal is None:
            return not self._call.peer.remote  # Over HTTP, it may be any client.
        return self._pooled.key is not None and is_known_person(self._call)

    async def _ask(self, method: str, params: Json) -> Json:
        question = self._fitted({"method": method, "params": params})
        if self._turns is None:
            self._turns = anyio.Lock()
        try:
            async with self._turns:
                answers = await self._call.ask_in_place({"question": question})
        except ToolError as error:
            raise RPCError(INTERNAL_ERROR, str(error)) from None
        answer: Json = answers["question"]
        return answer


async def once_connected(
    call: Call, bookmark: Json, get: Callable[[Call], Awaitable[Credentials | None]]
) -> Credentials | None:
    """What `get` gives. If an account is missing, the user is asked to connect it."""
    deadline = 0.0
    if "visits" in bookmark:
        # The answer says that the page was opened, and not that it is finished.
        deadline = anyio.current_time() + CONNECT_ACCOUNT_SECONDS
    while True:
        try:
            return await get(call)
        except NotConnected as missing:
            if not bookmark and opens_pages(call):
                page = {"message": missing.message, "url": missing.url}
                raise questions.ask_to_visit(call, [page]) from None
            if anyio.current_time() >= deadline:
                raise
        await anyio.sleep(CONNECT_ACCOUNT_SECONDS / 100)


def _lacks_completions(connection: Connection) -> bool:
    """The oldest revision has the method, and no capability for it."""
    offered = connection.handshake.capabilities
    return connection.revision.completions and "completions" not in offered


def _for_caller(error: RPCError, call: Call, connection: Connection) -> RPCError:
    """A missing resource has the code of the caller's revision."""
    missing = connection.revision.missing_resource, NEWEST_LEGACY.missing_resource
    if isinstance(call.params, Located) and error.code in missing:
        return RPCError(call.revision.missing_resource, error.message, error.data)
    return error


def _handlers_for(call: Call, on_question: OnQuestion | None = None) -> Handlers:
    """Asks the remote server for no more than this caller wants to hear."""
    on_progress = on_log = level = None
    if call.peer.streams:
        level = log_threshold(call)
    if call.detached or (call.peer.streams and call.meta.progress_token is not None):
        on_progress = partial(_relay_progress, call)
    if level is not None:
        on_log = partial(_relay_log, call)
    if on_progress is None and on_log is None and on_question is None:
        return NO_HANDLERS
    # With questions comes a session, whose one level has to serve every caller.
    if level is None or on_question is not None:
        level = "debug"
    return Handlers(on_progress, on_log, on_question, log_level=level)


async def _relay_progress(call: Call, params: Json) -> None:
    progress = params.get("progress")
    total, message = params.get("total"), params.get("message")
    if not _is_number(total):
        total = None
    if not isinstance(message, str):
        message = None
    if _is_number(progress):
        await send_progress(call, params["progress"], total, message)


async def _relay_log(call: Call, params: Json) -> None:
    level, logger = params.get("level"), params.get("logger")
    if not isinstance(logger, str):
        logger = None
    if isinstance(level, str) and level in SEVERITY:
        await send_log(call, level, params.get("data"), logger)


def _is_number(value: object) -> bool:
    if type(value) is int:
        return value.bit_length() < 64
    return type(value) is float
