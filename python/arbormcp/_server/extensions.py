"""Says when each extension is installed, and stands in for those that are not yet.

Each is imported here, when a server first needs it: for what it was given at the start,
for a definition, for a request's method, or for a call that asks for a service. Only
`assembly` adds more, for the recorder, and `running_mounts`, for a change of mounts.
"""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from arbormcp._core.call.call import Call, Role
from arbormcp._core.call.peer import Peer
from arbormcp._core.methods.extension import Extension, HTTPRoute, Serve
from arbormcp._core.methods.server_run import ExtensionType, ServerRun
from arbormcp._declare.definitions import Definition, Template, Tool
from arbormcp._wire.messages import Result
from arbormcp._wire.params import TASKS_EXTENSION, Listen
from arbormcp._wire.revisions import Revision

# The methods that every server answers, though few are ever asked.
_TASK_METHODS = "tasks/get", "tasks/update", "tasks/cancel"
_LIST_METHODS = "lists.list", "lists.get"
METHODS = *_TASK_METHODS, *_LIST_METHODS


def for_server(run: ServerRun) -> Iterator[ExtensionType]:
    """Those that a run has from its start."""
    node = run.node
    yield TaskOffer
    yield StatusRoute
    if run.store.shared:  # Another worker may use them, and this one has to follow.
        yield _tasks()
        yield from for_role(run, "fallback_asker")
    if may_have_accounts():
        from arbormcp._accounts.extension import Accounts

        yield Accounts
    if any(member.tool_search for member in node.family()):
        from arbormcp._extensions.search.extension import ToolSearch

        yield ToolSearch
    if any(member.readiness_checks for member in node.family()):
        from arbormcp._observe.readiness import Readiness

        yield Readiness
    if any(member.remotes for member in node.family()):
        from arbormcp._gateway.gateway import Gateway
        from arbormcp._tasks.hand_over import HandOver

        yield _tasks()
        yield Gateway
        yield HandOver  # A long tool may be one caller's own, or not yet listed here.


def may_have_accounts() -> bool:
    """Whether `CallerSecret` has been imported. Any function could then call one."""
    return "arbormcp._accounts.credentials" in sys.modules


def for_definition(definition: Definition) -> Iterator[ExtensionType]:
    """Those that a definition brings, whenever it is added."""
    if definition.kind == "route":
        from arbormcp._extensions.routes import Routes

        yield Routes
    if isinstance(definition, Template) and definition.lister is not None:
        from arbormcp._extensions.listers import Listers

        yield Listers
    if isinstance(definition, Tool) and definition.runs_as_task:
        yield _tasks()
    if isinstance(definition, Tool) and definition.is_long:
        from arbormcp._tasks.hand_over import HandOver

        yield HandOver
    has_page = isinstance(definition, Tool) and definition.app is not None
    if has_page or definition.extension == "apps":
        from arbormcp._extensions.apps.pages import Apps

        yield Apps
    if definition.extension == "skills":
        from arbormcp._extensions.skills.extension import Skills

        yield Skills


def for_method(method: str) -> Iterator[ExtensionType]:
    """Those that serve a method which the run does not have yet."""
    if method in _TASK_METHODS:
        yield _tasks()
    if method in _LIST_METHODS:
        from arbormcp._extensions.static_lists import StaticLists

        yield StaticLists


def for_role(run: ServerRun, role: Role) -> Iterator[ExtensionType]:
    """Those that provide a service of the run, or add to it."""
    if role == "detacher":
        yield _tasks()
    elif run.options.has_fallback:  # It is the fallback, and one of the pages.
        from arbormcp._approval.extension import Approval

        yield Approval


def _tasks() -> ExtensionType:
    from arbormcp._tasks.tasks import Tasks

    return Tasks


async def greeting(run: ServerRun, peer: Peer) -> bytes:
    """The first line of a server that announces itself."""
    from arbormcp._extensions import static_lists

    return await static_lists.greeting(run, peer)


class _TaskInterests(msgspec.Struct, rename="camel"):
    task_ids: Any = None


class _Listen(msgspec.Struct):
    notifications: _TaskInterests


class TaskOffer(Extension):
    """Any handler may detach, so every server declares tasks, before it has any."""

    def __init__(self, run: ServerRun) -> None:
        self.wrappers = {"subscriptions/listen": self._listen}

    def capabilities(self, revision: Revision) -> Mapping[str, Any]:
        return {TASKS_EXTENSION: {}} if revision.stateless else {}

    async def _listen(self, proceed: Serve, call: Call, params: Listen) -> Result:
        """Task ids are never acknowledged, but asking for them takes the capability."""
        if msgspec.json.decode(call.body, type=_Listen).notifications.task_ids:
            call.require("tasks")
        return await proceed(call, params)


class StatusRoute(Extension):
    """Serves `GET /statusz`, unless the server has a route of its own there."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run

    def http_route(self, method: str, path: str) -> HTTPRoute | None:
        if (method, path) != ("GET", "/statusz"):
            return None
        if any(one.path == path for one in self._run.registry.tables["route"].values()):
            return None
        from .status import serve_status

        return HTTPRoute(partial(serve_status, self._run), public=False)


class FileBuilders:
    """Makes the definitions of `app()` and `skills()`, for servers and plugins."""

    def page(
        self, uri: str, page: str | os.PathLike[str], options: Mapping[str, Any]
    ) -> Definition:
        from arbormcp._extensions.apps.pages import build_page

        return build_page(uri, page, options)

    def skills(
        self, directory: str | os.PathLike[str], scopes: Collection[str]
    ) -> Sequence[Definition]:
        from arbormcp._extensions.skills.files import build_skills

        return build_skills(directory, scopes)
