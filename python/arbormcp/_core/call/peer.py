"""A client, as its transport presents it."""

import math
from collections.abc import Hashable, Mapping
from types import MappingProxyType

from msgspec import Struct

from arbormcp._declare.definitions import Definition
from arbormcp._declare.injection import Dependency
from arbormcp._wire.ambient import Tap
from arbormcp._wire.errors import FORBIDDEN, Refusal
from arbormcp._wire.headers import Headers
from arbormcp._wire.params import Feature
from arbormcp._wire.principal import Principal
from arbormcp._wire.revisions import Revision

MAX_NAME_LENGTH = 100  # A session id carries the name in a header.


class ClientInfo(Struct, frozen=True):
    """What a client says it is. This is its claim, never proof."""

    name: str
    version: str = ""


def read_client(described: object) -> ClientInfo | None:
    """Forgiving, since no request should fail over a client's own name."""
    if not isinstance(described, dict) or "name" not in described:
        return None
    name, version = str(described["name"]), str(described.get("version") or "")
    return ClientInfo(name[:MAX_NAME_LENGTH], version[:MAX_NAME_LENGTH])


class Session(Struct, frozen=True):
    """What `initialize` settled."""

    key: str
    revision: Revision
    features: frozenset[Feature]
    expires: float = math.inf
    client: ClientInfo | None = None


class Peer:
    """Base class for a connected client.

    The defaults describe a trusted local one that cannot be sent notifications.
    """

    # Names the connection or session, within which request ids are unique. None if
    # the client cannot refer to a request later.
    key: str | None = None
    session: Session | None = None
    principal: Principal | None = None
    secret_number: int | None = None  # From 1, if its API key has several secrets.
    remote = False  # Untrusted, and its next message may reach another worker.
    on_desktop = False  # Its user started this process, so a browser here is theirs.
    streams = False  # Takes messages before the reply.
    departed = False  # Will send nothing more.
    raw_headers: Headers | None = None
    claims_stateless = False
    presumed: Revision | None = None  # The revision, without `_meta` or a session.
    tap: Tap | None = None  # A transport shows it whatever `send` is given.
    # What a test has put in the place of providers.
    overrides: Mapping[Hashable, Dependency] = MappingProxyType({})

    @property
    def revision(self) -> Revision | None:
        """What a message without `_meta` speaks."""
        if self.session is None:
            return self.presumed
        return self.session.revision

    @property
    def owner(self) -> str:
        """The principal's id, which is empty for an anonymous caller."""
        if self.principal is None:
            return ""
        return self.principal.id

    @property
    def headers(self) -> Mapping[str, str]:
        return MappingProxyType({})

    async def send(self, message: bytes) -> None:
        """Deliver a notification or request. Waits while the client is behind."""

    def on_masked_error(self, error: BaseException) -> None:
        """Sees each exception that is masked. Only the test client looks."""

    def holds(self, scopes: frozenset[str]) -> bool:
        if not scopes:
            return True
        if self.principal is None:
            return not self.remote
        return self.principal.unrestricted or scopes.issubset(self.principal.scopes)

    def permits(self, definition: Definition) -> bool:
        return self.holds(definition.scopes)

    def authorize(self, scopes: frozenset[str]) -> None:
        """Raise the refusal that names the scopes, unless the caller holds them."""
        if not self.holds(scopes):
            names = sorted(scopes)
            message = f"This needs the scopes: {' '.join(names)}."
            raise Refusal(FORBIDDEN, message, {"requiredScopes": names})
