"""Settles the revision with a server, and learns what the server is."""

from contextlib import suppress
from typing import Any, Protocol

import anyio
from msgspec import Struct, field

from arbormcp._loops.tasks import background
from arbormcp._native import VERSION
from arbormcp._wire.errors import UNSUPPORTED_VERSION, RPCError
from arbormcp._wire.messages import Json
from arbormcp._wire.params import PREFIX, TASKS_EXTENSION
from arbormcp._wire.revisions import LEGACY, NEWEST, NEWEST_LEGACY, REVISIONS, Revision

from .errors import ConnectionFailed
from .messages import convert, decode

# Some old servers ignore a method that they do not know.
SILENCE_SECONDS = 2.0

# Refusals that say nothing of which revisions a server speaks. They are HTTP statuses,
# which some servers also use as error codes.
_NOT_ABOUT_THE_ERA = frozenset([*range(300, 400), 401, 403, 429, 502, 503, 504])
_IDENTITY = {"name": "arbormcp", "version": VERSION}


class Send(Protocol):
    async def __call__(self, method: str, params: Json) -> bytes: ...


class ProbeWasFatal(Exception):
    """The child ended at `server/discover`, as some old servers do."""


class Handshake(Struct, frozen=True):
    """What was agreed. `introduction` is the whole `initialize` or discover result."""

    revision: Revision
    introduction: Json = {}
    capabilities: Json = {}
    server_info: Json = {}
    instructions: str | None = None

    @property
    def has_tasks(self) -> bool:
        """Whether the server may answer a call with a task, if that is declared."""
        extensions = self.capabilities.get("extensions")
        if not isinstance(extensions, dict):
            return False
        return self.revision.stateless and TASKS_EXTENSION in extensions


class _Introduction(Struct, rename="camel"):
    capabilities: Json = {}
    instructions: str | None = None
    server_info: Json = {}
    meta: Json = field(default_factory=dict, name="_meta")


def stateless_meta(capabilities: Json) -> Json:
    """What every request says of its client, in the revision without sessions."""
    return {
        PREFIX + "protocolVersion": NEWEST.version,
        PREFIX + "clientCapabilities": capabilities,
        PREFIX + "clientInfo": _IDENTITY,
    }


class Negotiation:
    """Each method raises `ConnectionFailed` or `RPCError` if nothing is agreed."""

    def __init__(self, send: Send, capabilities: Json) -> None:
        self._send = send
        self._capabilities = capabilities
        self._fallback = NEWEST_LEGACY

    async def insist_on(self, version: str) -> Handshake:
        """A server with sessions may answer with another revision that has them."""
        revision = REVISIONS[version]
        if not revision.stateless:
            return await self._initialize(revision)
        handshake = await self._probe()
        if handshake is None:
            raise ConnectionFailed(
                f"The server does not speak MCP {version}. Leave out revision=."
            )
        return handshake

    async def over_http(self) -> Handshake:
        """For a transport where every request gets some reply, in process included."""
        return await self._probe() or await self._initialize(self._fallback)

    async def over_stdio(self) -> Handshake:
        """For a transport where `server/discover`, the probe, may get no reply.

        Silence may be an old server or a slow start. So `initialize` follows after a
        while, with the probe still open, and the two replies may come in any order.
        """
        outcomes: list[Handshake | None] = []
        probed = anyio.Event()

        async def probe() -> None:
            try:
                outcomes.append(await self._probe())
            except ConnectionFailed as error:
                if error.may_have_run:
                    raise ProbeWasFatal from error
                raise
            probed.set()

        async with background() as group:
            group.start_soon(probe)
            with anyio.move_on_after(SILENCE_SECONDS):
                await probed.wait()
            if outcomes:
                return outcomes[0] or await self._initialize(self._fallback)
            try:
                session = await self._initialize(self._fallback)
            except RPCError:
                with anyio.move_on_after(SILENCE_SECONDS):
                    await probed.wait()
                if outcomes and outcomes[0]:
                    return outcomes[0]
                raise
            except ConnectionFailed:
                # If the child died, the probe knows whether to try again.
                with anyio.move_on_after(SILENCE_SECONDS):
                    await probed.wait()
                raise
            await anyio.sleep(0)  # Both replies may have come in one read.
        if outcomes and outcomes[0]:
            # It was only slow. But `initialize` ties some servers to the old era.
            with suppress(RPCError):
                return await self._probe() or session
        return session

    async def _probe(self) -> Handshake | None:
        """`None` for a server that needs `initialize`. Old ones refuse in many ways."""
        for _ in range(2):
            try:
                return await self._discover()
            except RPCError as error:
                if error.code in _NOT_ABOUT_THE_ERA:
                    raise
                if error.code != UNSUPPORTED_VERSION:
                    return None
                if not self._take_offer(error):
                    return None
            except ConnectionFailed as error:
                if error.status is None or error.status in _NOT_ABOUT_THE_ERA:
                    raise
                return None
        return None

    def _take_offer(self, refusal: RPCError) -> bool:
        """Whether the refusal has the stateless revision. Raises it if none suits."""
        offered: Any = None
        if isinstance(refusal.data, dict):
            offered = refusal.data.get("supported")
        if not isinstance(offered, list):
            return False
        for version, revision in REVISIONS.items():
            if version not in offered:
                continue
            if not revision.stateless:
                self._fallback = revision
            return revision.stateless
        raise refusal

    async def _discover(self) -> Handshake | None:
        params = {"_meta": stateless_meta(self._capabilities)}
        result = decode(await self._send("server/discover", params), dict)
        supported = result.get("supportedVersions")
        if isinstance(supported, list) and NEWEST.version in supported:
            return _handshake(NEWEST, result)
        return None

    async def _initialize(self, wanted: Revision) -> Handshake:
        params = {
            "protocolVersion": wanted.version,
            "capabilities": self._capabilities,
            "clientInfo": _IDENTITY,
        }
        result = decode(await self._send("initialize", params), dict)
        agreed = str(result.get("protocolVersion"))
        if agreed not in LEGACY:
            raise ConnectionFailed(
                f"The server speaks the unknown revision {agreed[:40]!r}."
            )
        return _handshake(LEGACY[agreed], result)


def _handshake(revision: Revision, result: Json) -> Handshake:
    about = convert(result, _Introduction)
    identity = about.server_info or about.meta.get(PREFIX + "serverInfo", {})
    return Handshake(
        revision,
        result,
        about.capabilities,
        convert(identity, dict),
        about.instructions,
    )
