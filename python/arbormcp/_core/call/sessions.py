"""Sessions of the revisions that have `initialize`.

A session's id is signed and holds all that `initialize` settled, so a session costs
the server nothing until it sets a log level, subscribes or is deleted. Each such fact
goes to the store and to every worker, which keeps a copy so that no call waits.

Most clients leave without a DELETE, and their facts would stay until the session
expires. So a full table makes room by ending the oldest session that has no stream
open. If its client does come back, it gets 404 and initializes again, which tells it
that its subscriptions are gone.

A worker that starts while the store is out of reach cannot know which sessions have
ended. Until it has read them, a session that is older than the worker gets 503.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from arbormcp._declare.uris import normalize
from arbormcp._log.logger import get_logger
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._store.store import FORMAT, read_record, unavailable
from arbormcp._support.signing import Signer, random_id
from arbormcp._support.tables import BoundedDict, ExpiringFilter
from arbormcp._wire.errors import UNAVAILABLE, Refusal
from arbormcp._wire.params import Capabilities, Feature
from arbormcp._wire.revisions import Revision

from .peer import ClientInfo, Peer, Session
from .quotas import SubscriptionQuota, share_of
from .session_format import (
    STORE_PREFIX,
    Fact,
    Subscription,
    Topic,
    holder_of,
    id_payload,
    session_from_id,
)

MAX_SUBSCRIPTIONS = 100_000
MAX_LOG_LEVELS = 100_000
# Past this the oldest moves to a filter, which may end a live session by mistake.
MAX_ENDED_SESSIONS = 300_000
MAX_VERIFIED_IDS = 10_000  # Whose signature need not be checked again.
SWEEP_SECONDS = 60
FILTER_PERIOD = 86_400  # At least. A session's life spans eight at most.

log = get_logger("arbormcp.store")


class _Level(NamedTuple):
    level: str
    expires: float


class _Subscriber(NamedTuple):
    """A session that has subscriptions."""

    by_uri: dict[str, Subscription]  # Normalized.
    holder: str
    expires: float


class Sessions:
    """Issues and checks session ids, and keeps this worker's copy of the facts."""

    def __init__(self, broadcasts: Broadcasts, signer: Signer, ttl: float) -> None:
        self.has_stream: Callable[[str], bool] = lambda key: False
        """Whether the session with that key has a stream open in this worker."""
        self.on_subscription: Callable[[str, str, bool], None] = lambda *change: None
        """Told of a session's key, a URI as spelled, and whether it was added."""
        self._broadcasts = broadcasts
        self._signer = signer
        self.ttl = ttl
        self._long_ended = ExpiringFilter(max(FILTER_PERIOD, ttl / 7))
        self._verified = BoundedDict[tuple[str, str], Session](MAX_VERIFIED_IDS)
        # These are all by session key, the oldest first.
        self._ended: OrderedDict[str, float] = OrderedDict()
        self._levels: OrderedDict[str, _Level] = OrderedDict()
        self._subscribers: OrderedDict[str, _Subscriber] = OrderedDict()
        self._subscribers_of: dict[str, OrderedDict[str, _Subscriber]] = {}
        self._quota = SubscriptionQuota()
        self._swept_at = 0.0
        self._began = time.time()
        # During a resync: the facts that have been learned since it began.
        self._learned: set[tuple[Topic, str]] | None = None
        broadcasts.handlers["fact"] = self._on_fact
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
            # To the microsecond, since it also tells which changes came before.
            expires = round(time.time() + self.ttl, 6)
            return Session(random_id(), revision, features, expires, client)
        return Session(peer.key or random_id(), revision, features, math.inf, client)

    def token(self, session: Session, owner: str) -> str:
        """The session's id, with which any worker can resume it for `owner`."""
        return self._signer.seal(id_payload(session), session.expires, owner)

    def resume(self, token: str, owner: str) -> Session | None:
        """None if the id is forged, another caller's, expired or ended.

        Raises a `Refusal` while it cannot be known whether the session has ended.
        """
        session = self._verified.get((token, owner))
        if session is None:
            opened = self._signer.open(token, owner)
            if opened is None:
                return None
            session = session_from_id(*opened)
            is_older = session.expires < self._began + self.ttl
            if is_older and self._broadcasts.awaits_first_resync:
                raise unavailable("is out of reach, so this session cannot be checked")
            self._verified[token, owner] = session
        if session.expires <= time.time() or session.key in self._ended:
            return None
        is_old = session.expires <= self._long_ended.latest
        if is_old and self._long_ended.holds(session.key, session.expires):
            return None
        return session

    async def end(self, session: Session) -> None:
        """End it in every worker, as DELETE does."""
        await self._publish(Fact.ended(session.key, session.expires))
        await self._broadcasts.emit("ended", session.key)

    def forget(self, key: str) -> None:
        """Drop the log level and subscriptions of a session that is over."""
        self._levels.pop(key, None)
        if key in self._subscribers:
            for uri in tuple(self._subscribers[key].by_uri):
                self._remove_subscription(key, uri)

    def level(self, session: Session) -> str | None:
        """What it last gave to `logging/setLevel`."""
        found = self._levels.get(session.key)
        return None if found is None else found.level

    async def set_level(self, session: Session, level: str) -> None:
        await self._publish(Fact.level(session.key, session.expires, level))

    def subscription(self, session_key: str, uri: str) -> str | None:
        """How the session spelled a normalized URI when it subscribed, if it did."""
        found = self._subscriptions(session_key).get(uri)
        return None if found is None else found.spelling

    def subscriptions_of(self, session_key: str) -> list[str]:
        """The URIs, as spelled, to which a session subscribes."""
        return [one.spelling for one in self._subscriptions(session_key).values()]

    def subscriptions(self) -> Iterator[tuple[str, str]]:
        """The session key and the URI, as spelled, of every subscription."""
        for key in tuple(self._subscribers):
            for uri in self.subscriptions_of(key):
                yield key, uri

    async def subscribe(self, session: Session, owner: str, spelling: str) -> None:
        """Raises a refusal if there is no room, and none can be made."""
        key, uri, holder = session.key, normalize(spelling), holder_of(owner)
        held = self._subscriptions(key)
        if uri in held:
            uri = held[uri].stored_uri
        elif len(held) >= MAX_SUBSCRIPTIONS // 10:
            message = f"One session can hold at most {len(held):,} subscriptions."
            raise Refusal(UNAVAILABLE, message)
        else:
            self._make_room_to_subscribe(key, holder)
        subscription = Subscription(spelling, holder, uri)
        await self._publish(Fact.subscribed(key, session.expires, subscription))

    async def unsubscribe(self, session: Session, spelling: str) -> None:
        uri = normalize(spelling)
        if held := self._subscriptions(session.key).get(uri):
            uri = held.stored_uri
        await self._publish(Fact.unsubscribed(session.key, session.expires, uri))

    def _subscriptions(self, key: str) -> dict[str, Subscription]:
        subscriber = self._subscribers.get(key)
        return {} if subscriber is None else subscriber.by_uri

    async def _publish(self, fact: Fact) -> None:
        """To the store first, so that a worker that starts meanwhile finds it."""
        is_remote = fact.expires != math.inf
        if is_remote and self._broadcasts.store.shared:
            await self._save(fact)
        elif is_remote:
            self._broadcasts.store.check()
        await self._broadcast(fact, shared=is_remote)

    async def _broadcast(self, fact: Fact, *, shared: bool) -> None:
        fields = fact.topic, fact.key, fact.value, fact.expires
        await self._broadcasts.emit("fact", *fields, shared=shared)

    async def _save(self, fact: Fact) -> None:
        ttl = fact.expires - time.time()
        if ttl > 0:
            record = msgspec.json.encode(fact)
            await self._broadcasts.store.put(fact.store_key, record, ttl)

    def _on_fact(self, topic: Topic, key: str, value: str, expires: float) -> None:
        self._learn(Fact(FORMAT, topic, key, value, expires))

    def _learn(self, fact: Fact) -> None:
        if self._learned is not None:
            self._learned.add((fact.topic, fact.key))
        self._sweep()
        key = fact.session_key
        if key in self._ended:  # A request that raced its session's end.
            return
        if fact.topic == "ended":
            self._end_here(key, fact.expires)
        elif fact.topic == "level":
            self._levels.pop(key, None)
            if len(self._levels) >= MAX_LOG_LEVELS:
                self._end_oldest_idle(self._levels, key)
            self._levels[key] = _Level(fact.value, fact.expires)
        else:
            uri, subscription = fact.subscription()
            held = self._subscriptions(key).get(uri)
            if held is not None and held != subscription:
                self._remove_subscription(key, uri)
            if subscription is not None and held != subscription:
                self._add_subscription(key, uri, subscription, fact.expires)

    def _add_subscription(
        self, key: str, uri: str, subscription: Subscription, expires: float
    ) -> None:
        holder = subscription.holder
        try:
            self._make_room_to_subscribe(key, holder)
        except Refusal as refusal:  # The worker that took the request had room.
            log.warning("A session's subscription is not followed here. %s", refusal)
            return
        subscriber = self._subscribers.setdefault(key, _Subscriber({}, holder, expires))
        self._subscribers_of.setdefault(subscriber.holder, OrderedDict())[key] = (
            subscriber
        )
        subscriber.by_uri[uri] = subscription
        self._quota.add(subscriber.holder, 1)
        self.on_subscription(key, subscription.spelling, True)

    def _remove_subscription(self, key: str, uri: str) -> None:
        by_uri, holder, _ = self._subscribers[key]
        subscription = by_uri.pop(uri)
        self._quota.add(holder, -1)
        if not by_uri:
            del self._subscribers[key], self._subscribers_of[holder][key]
            if not self._subscribers_of[holder]:
                del self._subscribers_of[holder]
        self.on_subscription(key, subscription.spelling, False)

    def _make_room_to_subscribe(self, key: str, holder: str) -> None:
        """A caller that has its share loses a session of its own, not another's."""
        share = share_of(MAX_SUBSCRIPTIONS)
        if holder and self._quota.held_by(holder) >= share:
            self._end_oldest_idle(self._subscribers_of[holder], key)
            self._quota.check(holder, share, 1)
        is_full = self._quota.total >= MAX_SUBSCRIPTIONS
        if is_full and not self._end_oldest_idle(self._subscribers, key):
            message = f"The server has {MAX_SUBSCRIPTIONS:,} subscriptions in use."
            raise Refusal(UNAVAILABLE, message)

    def _end_oldest_idle(self, table: OrderedDict[str, Any], spared: str) -> bool:
        """False if every session of the table is in use. A local one always is."""
        for _ in range(len(table)):
            key, entry = next(iter(table.items()))
            if key != spared and entry.expires != math.inf and not self.has_stream(key):
                self._end_here(key, entry.expires)
                return True
            table.move_to_end(key)
        return False

    def _end_here(self, key: str, expires: float) -> None:
        self._ended[key] = expires
        if len(self._ended) > MAX_ENDED_SESSIONS:
            self._long_ended.add(*self._ended.popitem(last=False))
        self.forget(key)

    def _sweep(self) -> None:
        """Now and then, forget the sessions that have expired."""
        now = time.time()
        if now < self._swept_at + SWEEP_SECONDS:
            return
        self._swept_at = now
        self._long_ended.drop_expired(now)
        # From the front only, since this table is the large one. An entry that is
        # out of order stays longer, which does no harm.
        while self._ended and next(iter(self._ended.values())) <= now:
            self._ended.popitem(last=False)
        for table in (self._levels, self._subscribers):
            for key in [key for key, entry in table.items() if entry.expires <= now]:
                self.forget(key)

    async def _resync(self) -> None:
        """Learn what the store knows, and give back what a restart made it forget."""
        learned = self._learned = set()
        try:
            for fact in await self._stored_facts():
                # A broadcast that came since the scan began is newer than the scan.
                if (fact.topic, fact.key) not in learned:
                    self._learn(fact)
            for fact in list(self._known_facts()):
                if (fact.topic, fact.key) in learned or fact.expires == math.inf:
                    continue
                await self._save(fact)
                # For workers that have started since the restart. Checked again,
                # since the fact may have changed during the write.
                if (fact.topic, fact.key) not in learned:
                    await self._broadcast(fact, shared=True)
        finally:
            self._learned = None

    async def _stored_facts(self) -> list[Fact]:
        """The oldest first, so that a full table keeps the newest sessions."""
        facts = []
        for record in await self._broadcasts.store.scan(STORE_PREFIX):
            try:
                facts.append(read_record(record, Fact))
            except Refusal as error:
                log.warning("Skipped a fact about a session. %s", error)
        return sorted(facts, key=lambda fact: (fact.expires, fact.topic))

    def _known_facts(self) -> Iterator[Fact]:
        for key, expires in self._ended.items():
            yield Fact.ended(key, expires)
        for key, (level, expires) in self._levels.items():
            yield Fact.level(key, expires, level)
        for key, (by_uri, _, expires) in self._subscribers.items():
            for subscription in by_uri.values():
                yield Fact.subscribed(key, expires, subscription)
