"""Sessions of the `initialize` revisions: a signed id, and the facts that change."""

import math
import time
from collections.abc import Iterator
from typing import Literal

import msgspec

from arbormcp._log.logger import get_logger
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._store.store import FORMAT, read_record
from arbormcp._support.signing import Signer, digest, random_id
from arbormcp._wire.errors import UNAVAILABLE, Refusal
from arbormcp._wire.params import Capabilities, Feature
from arbormcp._wire.revisions import LEGACY, Revision

from .peer import ClientInfo, Peer, Session
from .quotas import SubscriptionQuota, share_of

MAX_FACTS = 100_000  # Of each topic.
MAX_OPENED = 10_000  # Ids whose signature need not be checked again.
SWEEP_EVERY = 60

# The client's name travels among the features, where format 1 has room for it.
_CLIENT = "client:"

Topic = Literal["ended", "level", "subscribed"]

log = get_logger("arbormcp.store")


class Fact(msgspec.Struct):
    """One fact about a session, as the store holds it."""

    format: int
    topic: Topic
    key: str
    value: str
    expires: float


class Sessions:
    """Each worker keeps a copy of all facts, so that no call waits for the store."""

    def __init__(self, broadcasts: Broadcasts, signer: Signer, ttl: float) -> None:
        self._broadcasts = broadcasts
        self._signer = signer
        self._ttl = ttl
        self._facts: dict[Topic, dict[str, tuple[str, float]]] = {
            "ended": {},
            "level": {},
            "subscribed": {},
        }
        self._subscriptions = SubscriptionQuota()
        self._opened: dict[tuple[str, str], Session] = {}
        self._swept_at = 0.0
        # During a resync: what it need not touch.
        self._settled: set[tuple[Topic, str]] | None = None
        broadcasts.handlers["fact"] = self._learn
        broadcasts.resyncs.append(self._resync)

    def begin(
        self,
        peer: Peer,
        revision: Revision,
        capabilities: Capabilities,
        client: ClientInfo | None,
    ) -> Session:
        allowed: dict[Feature, bool] = {
            "elicitation": revision.elicitation,
            "elicitation.url": revision.url_elicitation,
            "sampling.tools": revision.sampling_tools,
            "tasks": False,
        }
        features = frozenset(
            feature for feature in capabilities.features() if allowed.get(feature, True)
        )
        if peer.remote:
            expires = int(time.time() + self._ttl)
            return Session(random_id(), revision, features, expires, client)
        return Session(peer.key or random_id(), revision, features, math.inf, client)

    def token(self, session: Session, owner: str) -> str:
        """The session's id, with which any worker can resume it for `owner`."""
        features: list[str] = sorted(session.features)
        if session.client is not None:
            features.append(_CLIENT + msgspec.json.encode(session.client).decode())
        payload = [session.key, session.revision.version, features]
        return self._signer.seal(payload, session.expires, owner)

    def resume(self, token: str, owner: str) -> Session | None:
        """None if the id is forged, another caller's, expired or ended."""
        session = self._opened.get((token, owner)) or self._open(token, owner)
        if session is None or session.expires <= time.time():
            return None
        if self.get("ended", session):
            return None
        return session

    def _open(self, token: str, owner: str) -> Session | None:
        opened = self._signer.open(token, owner)
        if opened is None:
            return None
        (key, version, features), expires = opened
        client = None
        if features and features[-1].startswith(_CLIENT):
            described = features.pop().removeprefix(_CLIENT)
            client = msgspec.json.decode(described, type=ClientInfo)
        session = Session(key, LEGACY[version], frozenset(features), expires, client)
        if len(self._opened) >= MAX_OPENED:
            self._opened.clear()
        self._opened[token, owner] = session
        return session

    def get(self, topic: Topic, session: Session, about: str = "") -> str:
        """A fact's value, which is empty if there is none."""
        return self._facts[topic].get(f"{session.key} {about}", ("", 0))[0]

    def subscription(self, session: Session, uri: str, as_sent: str) -> str | None:
        """How the session spelled a normalized URI when it subscribed, if it did."""
        if value := self.get("subscribed", session, uri):
            return _spelling(value) or uri
        # Earlier releases stored URIs as they came.
        if as_sent != uri and self.get("subscribed", session, as_sent):
            return as_sent
        return None

    def subscriptions(self) -> Iterator[tuple[str, str]]:
        """The session key and the URI, as spelled, of every subscription."""
        for key, (value, _) in self._facts["subscribed"].items():
            session_key, _, uri = key.partition(" ")
            yield session_key, _spelling(value) or uri

    async def subscribe(
        self, session: Session, owner: str, uri: str, as_sent: str
    ) -> None:
        """Raises a refusal if the session or its owner has its share of the table."""
        # Any value but the empty one subscribes, so it can say who, and as what.
        holder = digest(owner)[:12] if owner else "1"
        if not self.get("subscribed", session, uri):
            self._sweep()
            self._subscriptions.check(session.key, MAX_FACTS // 10, 1, "session")
            if owner:
                self._subscriptions.check(holder, share_of(MAX_FACTS), 1, "caller")
        value = holder if as_sent == uri else f"{holder} {as_sent}"
        await self.set("subscribed", session, value, uri)

    async def set(
        self, topic: Topic, session: Session, value: str, about: str = ""
    ) -> None:
        """An empty value removes the fact."""
        key = f"{session.key} {about}"
        if value and key not in self._facts[topic] and not self._has_room(topic):
            raise Refusal(
                UNAVAILABLE,
                f"The table of sessions is full ({MAX_FACTS:,}). "
                "Lower MCP_SESSION_TTL.",
            )
        shared = session.expires != math.inf
        if shared and self._broadcasts.store.shared:
            await self._save(Fact(FORMAT, topic, key, value, session.expires))
        elif shared:
            self._broadcasts.store.check()
        await self._broadcasts.emit(
            "fact", topic, key, value, session.expires, shared=shared
        )

    def _learn(self, topic: Topic, key: str, value: str, expires: float) -> None:
        if self._settled is not None:
            self._settled.add((topic, key))
        known = key in self._facts[topic]
        if known:
            self._forget(topic, key)
        if value and (known or self._has_room(topic)):
            self._facts[topic][key] = value, expires
            self._count(topic, key, value, 1)

    def _forget(self, topic: Topic, key: str) -> None:
        value, _ = self._facts[topic].pop(key)
        self._count(topic, key, value, -1)

    def _count(self, topic: Topic, key: str, value: str, change: int) -> None:
        if topic == "subscribed":
            session_key, _, _ = key.partition(" ")
            self._subscriptions.add(session_key, change)
            holder, _, _ = value.partition(" ")
            self._subscriptions.add(holder, change)

    def _has_room(self, topic: Topic) -> bool:
        self._sweep()
        return len(self._facts[topic]) < MAX_FACTS

    def _sweep(self) -> None:
        """Now and then, forget the facts of sessions that have expired or ended."""
        now = time.time()
        if now < self._swept_at + SWEEP_EVERY:
            return
        self._swept_at = now
        ended = set(self._facts["ended"])
        for topic, table in self._facts.items():
            for key, (_, expires) in tuple(table.items()):
                session_key, _, _ = key.partition(" ")
                is_moot = topic != "ended" and f"{session_key} " in ended
                if expires <= now or is_moot:
                    self._forget(topic, key)

    async def _save(self, fact: Fact) -> None:
        ttl = fact.expires - time.time()
        if ttl > 0:
            key = f"session:{fact.topic}:{fact.key}"
            await self._broadcasts.store.put(key, msgspec.json.encode(fact), ttl)

    async def _resync(self) -> None:
        """Learn what the store knows, and give back what a restart made it forget."""
        settled = self._settled = set()
        try:
            for record in await self._broadcasts.store.scan("session:"):
                try:
                    fact = read_record(record, Fact)
                except Refusal as error:
                    log.warning("Skipped a fact about a session. %s", error)
                    continue
                # A broadcast that came since the scan began is newer.
                if (fact.topic, fact.key) not in settled:
                    self._learn(fact.topic, fact.key, fact.value, fact.expires)
            for topic, table in tuple(self._facts.items()):
                for key, (value, expires) in tuple(table.items()):
                    if (topic, key) in settled or expires == math.inf:
                        continue
                    await self._save(Fact(FORMAT, topic, key, value, expires))
                    # For workers that have started since the restart.
                    if (topic, key) not in settled:
                        await self._broadcasts.emit("fact", topic, key, value, expires)
        finally:
            self._settled = None


def _spelling(value: str) -> str:
    _, _, spelling = value.partition(" ")
    return spelling
