"""Sessions of the `initialize` revisions: a signed id, and the few facts that change after it is issued."""

import math
import time
from typing import Literal

import msgspec

from arbormcp._log.logger import get_logger
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._store.store import FORMAT, read_record
from arbormcp._support.signing import Signer, random_id
from arbormcp._wire.errors import UNAVAILABLE, Refusal
from arbormcp._wire.params import Capabilities, Feature
from arbormcp._wire.revisions import LEGACY, Revision

from .call import Peer, Session

MAX_FACTS = 100_000  # of each topic

Topic = Literal["ended", "level", "subscribed"]

log = get_logger("arbormcp.store")


class Fact(msgspec.Struct):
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
        self._swept_at = 0.0
        self._settled: set[tuple[Topic, str]] | None = (
            None  # during a resync: what it need not touch
        )
        broadcasts.handlers["fact"] = self._learn
        broadcasts.resyncs.append(self._resync)

    def begin(
        self, peer: Peer, revision: Revision, capabilities: Capabilities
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
            return Session(
                random_id(), revision, features, int(time.time() + self._ttl)
            )
        return Session(peer.key or random_id(), revision, features)

    def token(self, session: Session, owner: str) -> str:
        payload = [session.key, session.revision.version, sorted(session.features)]
        return self._signer.seal(payload, session.expires, owner)

    def resume(self, token: str, owner: str) -> Session | None:
        opened = self._signer.open(token, owner)
        if opened is None:
            return None
        (key, version, features), expires = opened
        session = Session(key, LEGACY[version], frozenset(features), expires)
        return None if self.get("ended", session) else session

    def get(self, topic: Topic, session: Session, about: str = "") -> str:
        return self._facts[topic].get(f"{session.key} {about}", ("", 0))[0]

    def subjects(self, topic: Topic) -> list[list[str]]:
        """The session key and subject of each fact."""
        return [key.split(" ", 1) for key in self._facts[topic]]

    async def set(
        self, topic: Topic, session: Session, value: str, about: str = ""
    ) -> None:
        """An empty value removes the fact."""
        key = f"{session.key} {about}"
        if value and key not in self._facts[topic] and not self._has_room(topic):
            raise Refusal(
                UNAVAILABLE,
                f"The table of sessions is full ({MAX_FACTS:,}). Lower MCP_SESSION_TTL.",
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
        if not value:
            self._facts[topic].pop(key, None)
        elif key in self._facts[topic] or self._has_room(topic):
            self._facts[topic][key] = value, expires

    def _has_room(self, topic: Topic) -> bool:
        now = time.time()
        if now > self._swept_at + 60:
            self._swept_at = now
            ended = self._facts["ended"]
            for name, table in self._facts.items():
                self._facts[name] = {
                    key: fact
                    for key, fact in table.items()
                    if fact[1] > now
                    and (name == "ended" or key[: key.index(" ") + 1] not in ended)
                }
        return len(self._facts[topic]) < MAX_FACTS

    async def _save(self, fact: Fact) -> None:
        if (ttl := fact.expires - time.time()) > 0:
            await self._broadcasts.store.put(
                f"session:{fact.topic}:{fact.key}", msgspec.json.encode(fact), ttl
            )

    async def _resync(self) -> None:
        """Learn what the store knows, and give back what a restart has made it forget."""
        settled = self._settled = set()
        try:
            for record in await self._broadcasts.store.scan("session:"):
                try:
                    fact = read_record(record, Fact)
                except Refusal as error:
                    log.warning("Skipped a fact about a session. %s", error)
                    continue
                if (
                    fact.topic,
                    fact.key,
                ) not in settled:  # a broadcast since the scan began is newer
                    self._learn(fact.topic, fact.key, fact.value, fact.expires)
            for topic, table in tuple(self._facts.items()):
                for key, (value, expires) in tuple(table.items()):
                    if (topic, key) not in settled and expires != math.inf:
                        await self._save(Fact(FORMAT, topic, key, value, expires))
                        if (
                            (topic, key) not in settled
                        ):  # for workers that have started since the restart
                            await self._broadcasts.emit(
                                "fact", topic, key, value, expires
                            )
        finally:
            self._settled = None
