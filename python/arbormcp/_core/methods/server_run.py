"""All that an extension may use of the engine."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import anyio

from arbormcp._core.call.call import Call, Options, Services
from arbormcp._core.call.in_flight import InFlight
from arbormcp._core.call.sessions import Sessions
from arbormcp._declare.node import ServerNode
from arbormcp._declare.registry import Registry
from arbormcp._store.store import Store
from arbormcp._support.settings import Limits

from .catalog import Catalog
from .extension import Extension
from .subscriptions import Subscriptions

if TYPE_CHECKING:
    from arbormcp._store.sole_worker import SoleWorkerLock


class ServerRun(Protocol):
    """One run of a server. The `Engine` is one, and mypy holds extensions to this."""

    services: Services
    """What a `Call` is built from."""
    options: Options
    limits: Limits
    node: ServerNode
    registry: Registry
    catalog: Catalog
    store: Store
    keys: Sequence[str]
    """The state keys. The first signs and encrypts."""
    sessions: Sessions
    subscriptions: Subscriptions
    in_flight: InFlight

    transport: Literal["stdio", "http"] | None
    """With both, HTTP. None if it is called only within its own process."""
    sole_worker: "SoleWorkerLock | None"
    """None unless this process is one of the workers of `MCP_WORKERS`."""
    is_declaring: bool
    """True until every plugin has registered, so a definition may yet be missing."""
    stopping: anyio.Event
    """Set when the shutdown begins. It exists only once the server serves."""
    deadline: float
    """The end of the grace period, once the shutdown has begun."""

    @property
    def is_serving(self) -> bool:
        """False before and after, and under an ASGI host that runs no lifespan."""

    def respond(self, call: Call) -> Awaitable[bytes | None]:
        """Serve a call in a task of its own, and give its reply."""

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Start a task that is cancelled when the server has drained."""

    async def broadcast(self, topic: str, *arguments: Any) -> None:
        """Run the topic's handler here and, unless that returns True, in all workers.

        The arguments must be JSON. Raises a `Refusal` if the store is out of reach.
        """


ExtensionType = Callable[[ServerRun], Extension]
