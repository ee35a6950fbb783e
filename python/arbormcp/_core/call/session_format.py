"""How sessions are written down: in their ids, in the store and in broadcasts.

This is format 1, which every release must read. Its packing into strings is known
here alone, and the rest of the code has typed records.
"""

from typing import Any, Literal, NamedTuple

import msgspec

from arbormcp._declare.uris import normalize
from arbormcp._store.store import FORMAT
from arbormcp._support.signing import digest
from arbormcp._wire.revisions import LEGACY

from .peer import ClientInfo, Session

STORE_PREFIX = "session:"

# An id has no field for the client's name, so that is the last of its features.
_CLIENT = "client:"
_ANONYMOUS = "1"

Topic = Literal["ended", "level", "subscribed"]


def id_payload(session: Session) -> list[Any]:
    """What is signed to make a session's id."""
    features: list[str] = sorted(session.features)
    if session.client is not None:
        features.append(_CLIENT + msgspec.json.encode(session.client).decode())
    return [session.key, session.revision.version, features]


def session_from_id(payload: list[Any], expires: float) -> Session:
    key, version, features = payload
    client = None
    if features and features[-1].startswith(_CLIENT):
        described = features.pop().removeprefix(_CLIENT)
        client = msgspec.json.decode(described, type=ClientInfo)
    return Session(key, LEGACY[version], frozenset(features), expires, client)


def holder_of(owner: str) -> str:
    """What stands for a principal in a subscription. Empty for an anonymous caller."""
    return digest(owner)[:12] if owner else ""


class Subscription(NamedTuple):
    """One session's subscription to one resource."""

    spelling: str  # The URI as the client sent it, and as it is notified of it.
    holder: str
    stored_uri: str  # In the fact's key. Records of 1b1076d have it not normalized.


class Fact(msgspec.Struct):
    """One thing that has changed about a session. An empty `value` withdraws it."""

    format: int
    topic: Topic
    key: str  # The session's key, a space, and the URI if it is a subscription.
    value: str
    expires: float

    @classmethod
    def ended(cls, session_key: str, expires: float) -> "Fact":
        return cls(FORMAT, "ended", f"{session_key} ", "1", expires)

    @classmethod
    def level(cls, session_key: str, expires: float, level: str) -> "Fact":
        return cls(FORMAT, "level", f"{session_key} ", level, expires)

    @classmethod
    def subscribed(
        cls, session_key: str, expires: float, subscription: Subscription
    ) -> "Fact":
        spelling, holder, uri = subscription
        value = holder or _ANONYMOUS
        if spelling != uri:
            value += f" {spelling}"
        return cls(FORMAT, "subscribed", f"{session_key} {uri}", value, expires)

    @classmethod
    def unsubscribed(cls, session_key: str, expires: float, uri: str) -> "Fact":
        return cls(FORMAT, "subscribed", f"{session_key} {uri}", "", expires)

    @property
    def store_key(self) -> str:
        return f"{STORE_PREFIX}{self.topic}:{self.key}"

    @property
    def session_key(self) -> str:
        return self.key.partition(" ")[0]

    def subscription(self) -> tuple[str, Subscription | None]:
        """The normalized URI, and the subscription to it unless that has ended."""
        _, _, uri = self.key.partition(" ")
        if not self.value:
            return normalize(uri), None
        holder, _, spelling = self.value.partition(" ")
        if holder == _ANONYMOUS:
            holder = ""
        return normalize(uri), Subscription(spelling or uri, holder, uri)
