"""Says when each extension is installed. Nothing else installs one.

An optional one is imported here, when a server first needs it.
"""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from arbormcp._approval.extension import Approval
from arbormcp._core.methods.extension import Extension, HTTPRoute
from arbormcp._core.methods.server_run import ExtensionType, ServerRun
from arbormcp._declare.definitions import Definition, Template, Tool
from arbormcp._declare.node import ServerNode
from arbormcp._extensions.static_lists import StaticLists
from arbormcp._support.settings import setting
from arbormcp._tasks.tasks import Tasks


def for_server(node: ServerNode) -> Iterator[ExtensionType]:
    """Those that a run has from its start."""
    yield Tasks
    yield StaticLists
    yield StatusRoute
    if setting("MCP_APPROVAL_PAGE"):
        yield Approval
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
