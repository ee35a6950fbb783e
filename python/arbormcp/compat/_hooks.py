"""Puts a ported server's middleware, and its overrides, in the path of requests."""

from functools import partial
from typing import Any

from arbormcp import Server

from . import _checks as checks
from ._component import Around
from ._context import Context, current
from ._middleware import LISTERS, Chain, amended, key_of, refuse_undeclared, run_chain
from ._own_requests import as_native_result
from ._refusals import HOOKS
from ._tools import Tool


class Hooks:
    """FastMCP's middleware, and overrides of `call_tool`, `list_tools` and its kin.

    Each is installed as arbormcp's middleware only once something needs it.
    """

    def __init__(self, server: Any) -> None:
        self._server = server
        self.chain = Chain(partial(Server.middleware, server))
        self.runs_chain = False
        self._runs_listers = False

    def adopt_overrides(self) -> None:
        """Refuses those that cannot be honoured."""
        server = self._server
        components = server._components
        components.refuse_each(checks.in_overrides(server))
        is_composed = self.chain or components.children or components.has_native
        if is_composed and checks.overrides(server, "call_tool"):
            what = "Overriding call_tool() beside middleware, mounts, add() or use()"
            components.refuse(what, HOOKS)
        if checks.overrides(server, *LISTERS.values()) and not self._runs_listers:
            self._runs_listers = True
            Server.middleware(server, self._through_listers, listings=True)

    def adopt_middleware(self) -> None:
        """Refuses any that cannot be honoured."""
        server = self._server
        obstacles = checks.in_middleware(self.chain, server._dialect)
        server._components.refuse_each(obstacles)
        if self.chain and not self.runs_chain:
            self.runs_chain = True
            Server.middleware(server, self._through_chain, listings=True)

    def around_tool(self, tool: Tool) -> Around | None:
        """A server that overrides `call_tool` has every call go through it."""
        server = self._server
        if not checks.overrides(server, "call_tool"):
            return None

        async def around(context: Context, sent: dict[str, Any]) -> Any:
            rest = [context] if server._dialect.call_tool_takes_context else []
            try:
                value = await server.call_tool(tool.name, sent, *rest)
            except Exception as error:
                raise server._wording.of_middleware("tools/call", error) from None
            return as_native_result(value)

        return around

    async def _through_chain(self, native: Any, call_next: Any) -> Any:
        return await run_chain(self._server, self.chain, native, call_next)

    async def _through_listers(self, native: Any, call_next: Any) -> Any:
        """A server that overrides `list_tools` or its kin has the last word on them."""
        server = self._server
        entries = await call_next()
        lister = LISTERS.get(native.method)
        if lister is None or not checks.overrides(server, lister):
            return entries
        ported = server._components.offered_in(native.method)
        token = current.set(Context(native, server))
        try:
            wanted = await getattr(server, lister)()
        finally:
            current.reset(token)
        refuse_undeclared(wanted, ported)
        others = [key_of(entry) for entry in entries if key_of(entry) not in ported]
        return amended(entries, wanted, also=others)
