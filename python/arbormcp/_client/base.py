"""The client side of the protocol, shared by the test client, the command line and LangChain."""

from abc import ABC, abstractmethod
from itertools import count
from typing import Any, TypeVar

import msgspec

from arbormcp._declare.results import block_from_wire
from arbormcp._native import VERSION
from arbormcp._wire.content import Message
from arbormcp._wire.errors import INTERNAL_ERROR, METHOD_NOT_FOUND, Error, RPCError
from arbormcp._wire.listings import PromptInfo, ResourceInfo, ToolInfo
from arbormcp._wire.params import PREFIX
from arbormcp._wire.revisions import LEGACY, REVISIONS

from .results import CallResult, Contents, PromptResult

T = TypeVar("T")
Json = dict[str, Any]

MAX_ROUNDS = 200
MAX_PAGES = 10_000

_IDENTITY = {"name": "arbormcp", "version": VERSION}


class BaseClient(ABC):
    def __init__(self, revision: str, capabilities: Json) -> None:
        if revision not in REVISIONS:
            raise ValueError(
                f"Unknown revision {revision!r}. Choose from: {', '.join(REVISIONS)}."
            )
        self._revision = REVISIONS[revision]
        self._capabilities = capabilities
        self._ids = count(1)

    @abstractmethod
    async def _exchange(self, message: Json) -> Json | None:
        """Send a message and, for a request, return its reply. Whatever else arrives goes to `_incoming`."""

    async def _answer(self, method: str, params: Json) -> Json:
        """The result for one of the server's questions."""
        raise Error(
            f"The server sent {method}, which this client did not offer to answer."
        )

    def _notified(self, method: str, params: Json) -> None:
        """A notification has arrived."""
        return

    async def request(self, method: str, params: Json | None = None) -> Json:
        """The raw result of any method, after answering its questions. Raises `RPCError`."""
        resumption: Json = {}
        for _ in range(MAX_ROUNDS):
            result = await self._request_once(method, {**(params or {}), **resumption})
            if result.get("resultType") != "input_required":
                return result
            resumption = (
                {"requestState": result["requestState"]}
                if "requestState" in result
                else {}
            )
            resumption["inputResponses"] = {
                key: await self._answer(question["method"], question.get("params", {}))
                for key, question in result.get("inputRequests", {}).items()
            }
        raise Error(f"The server was still asking questions after {MAX_ROUNDS} rounds.")

    async def call_tool(self, name: str, arguments: Json | None = None) -> CallResult:
        """A tool's failure is a result with `is_error`. An unknown tool or a refusal raises `RPCError`."""
        result = await self.request(
            "tools/call", {"name": name, "arguments": arguments or {}}
        )
        content = [block_from_wire(block) for block in result["content"]]
        return CallResult(
            content,
            result.get("structuredContent"),
            result.get("isError", False),
            result.get("_meta", {}),
        )

    async def read_resource(self, uri: str) -> list[Contents]:
        return msgspec.convert(
            (await self.request("resources/read", {"uri": uri}))["contents"],
            list[Contents],
        )

    async def get_prompt(
        self, name: str, arguments: Json | None = None
    ) -> PromptResult:
        result = await self.request(
            "prompts/get", {"name": name, "arguments": arguments or {}}
        )
        messages = [
            Message(one["role"], block_from_wire(one["content"]))
            for one in result["messages"]
        ]
        return PromptResult(messages, result.get("description"))

    async def complete(
        self, target: str, argument: str, value: str = "", chosen: Json | None = None
    ) -> list[str]:
        """Suggestions for an argument of a prompt (by name) or of a resource template (by URI template)."""
        ref = (
            {"type": "ref/resource", "uri": target}
            if "{" in target or "://" in target
            else {"type": "ref/prompt", "name": target}
        )
        params = {
            "ref": ref,
            "argument": {"name": argument, "value": value},
            "context": {"arguments": chosen or {}},
        }
        return list(
            (await self.request("completion/complete", params))["completion"]["values"]
        )

    async def list_tools(self) -> list[ToolInfo]:
        return await self._list("tools/list", "tools", ToolInfo)

    async def list_resources(self) -> list[ResourceInfo]:
        return await self._list("resources/list", "resources", ResourceInfo)

    async def list_resource_templates(self) -> list[ResourceInfo]:
        return await self._list(
            "resources/templates/list", "resourceTemplates", ResourceInfo
        )

    async def list_prompts(self) -> list[PromptInfo]:
        return await self._list("prompts/list", "prompts", PromptInfo)

    async def _list(self, method: str, member: str, shape: type[T]) -> list[T]:
        entries: list[T] = []
        params: Json = {}
        for _ in range(MAX_PAGES):
            page = await self.request(method, params)
            entries += (msgspec.convert(entry, shape) for entry in page[member])
            if page.get("nextCursor") is None:
                return entries
            params = {"cursor": page["nextCursor"]}
        raise Error(f"{method} had not ended after {MAX_PAGES:,} pages.")

    async def _initialize(self) -> Json:
        """The handshake, for the revisions that have one."""
        params = {
            "protocolVersion": self._revision.version,
            "capabilities": self._capabilities,
            "clientInfo": _IDENTITY,
        }
        result = await self.request("initialize", params)
        if (agreed := result["protocolVersion"]) not in LEGACY:
            raise Error(f"The server speaks the unknown revision {agreed!r}.")
        self._revision = LEGACY[agreed]
        await self._exchange({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return result

    async def _request_once(self, method: str, params: Json) -> Json:
        id = next(self._ids)
        meta: Json = {"progressToken": id}
        if self._revision.stateless:
            meta[PREFIX + "protocolVersion"] = self._revision.version
            meta[PREFIX + "clientCapabilities"] = self._capabilities
            meta[PREFIX + "logLevel"] = "debug"
        params["_meta"] = {**meta, **params["_meta"]} if "_meta" in params else meta
        reply = await self._exchange(
            {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        )
        if reply is None:
            raise RPCError(INTERNAL_ERROR, "The request ended without a reply.")
        if "error" in reply:
            raise RPCError(
                reply["error"]["code"],
                reply["error"]["message"],
                reply["error"].get("data"),
            )
        return reply["result"]  # type: ignore[no-any-return]

    async def _incoming(self, message: Json) -> None:
        method, params = message["method"], message.get("params") or {}
        if "id" not in message:
            return self._notified(method, params)
        outcome: Json = {
            "error": {"code": METHOD_NOT_FOUND, "message": "Method not found."}
        }
        if method == "ping":
            outcome = {"result": {}}
        elif method in ("elicitation/create", "sampling/createMessage", "roots/list"):
            outcome = {"result": await self._answer(method, params)}
        await self._exchange({"jsonrpc": "2.0", "id": message["id"], **outcome})
