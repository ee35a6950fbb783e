"""Keeps durable tasks in the work queue, and says how one is run again.

Each has an entry there from before its record is written until after its outcome is.
The holder renews the entry, so it comes to another worker only once nobody runs the
task. An entry too many does no harm: the record says who holds a task.

Each checkpoint writes the whole record again, with the arguments.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
import msgspec
from msgspec.structs import asdict

from arbormcp._core.call.call import Call, Services
from arbormcp._core.call.peer import Peer, Session
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._log.redaction import redact
from arbormcp._native import REQUEST
from arbormcp._store.store import Store
from arbormcp._store.work_queue import Entry
from arbormcp._wire.errors import Refusal
from arbormcp._wire.params import PREFIX, Named
from arbormcp._wire.principal import Principal, SignedIn
from arbormcp._wire.revisions import REVISIONS

from .ledger import LEASE, RENEWAL, SAVE_SOON, for_each
from .record import Job, Record

MAX_CRASHES = 3
MAX_TAKEN = 200


def job_for(call: Call) -> Job:
    """What is kept of a request: no header, and nothing of `_meta` but capabilities."""
    assert isinstance(call.params, Named)
    who = call.peer.principal
    job = Job(
        arguments=call.params.arguments,
        principal=who and _without_secrets(who),
        grant=who.grant if isinstance(who, SignedIn) else None,
        remote=call.peer.remote,
        on_desktop=call.peer.on_desktop,
        capabilities=call.meta.capabilities,
        answers=call.open_questions().answers,
    )
    if call.session is not None:
        job.features = call.features()
    return job


def _without_secrets(who: Principal) -> Principal:
    """An authenticator may put a token among the claims, or in a subclass's field."""
    claims = redact(msgspec.to_builtins(dict(who.claims), enc_hook=repr))
    return Principal(who.id, who.scopes, claims, who.unrestricted, who.expires)


def request_for(record: Record, services: Services) -> Call:
    """Stands in for the request that began a task in another process."""
    job, revision = record.job, REVISIONS[record.revision]
    assert job is not None
    peer = Peer()
    peer.principal, peer.remote, peer.streams = job.principal, job.remote, True
    if job.principal is not None and job.grant is not None:
        peer.principal = SignedIn(**asdict(job.principal), grant=job.grant)
    peer.on_desktop = job.on_desktop
    params: dict[str, object] = {"name": record.tool, "arguments": job.arguments}
    if revision.stateless:
        params["_meta"] = {
            PREFIX + "protocolVersion": revision.version,
            PREFIX + "clientCapabilities": job.capabilities,
        }
    else:
        peer.session = Session(record.id, revision, job.features)
    frame = REQUEST, record.id, "tools/call", msgspec.json.encode(params)
    request = Call(services, peer, frame)
    request.log_id = record.call_id
    request.open_questions().answers = job.answers
    request.open_questions().carried.update(job.carried)
    return request


class HeldEntries:
    """The queue's entries for the durable tasks that this worker holds."""

    def __init__(self, run: ServerRun, store: Store) -> None:
        self._run = run
        self._queue = store.work_queue(LEASE)
        self._receipts: dict[str, str] = {}  # By task.
        self._finished: list[str] = []
        self._returned: list[str] = []
        self._is_tending = self._is_returning = False
        # A renewal that began before a hand-back must not end after it. It would hide
        # the entry again, and the next worker would wait out a whole lease.
        self._one_at_a_time = anyio.Lock(fast_acquire=True)

    async def hold(self, id: str, receipt: str | None = None) -> None:
        """Renew this entry from now on, or a new one. Raises a `Refusal`."""
        self._receipts[id] = receipt or await self._queue.offer(id)
        self._tend_soon()

    def holds(self, entry: Entry) -> bool:
        return self._receipts.get(entry.item) == entry.receipt

    def finish(self, id: str) -> None:
        if id in self._receipts:
            self.discard(self._receipts.pop(id))

    def discard(self, receipt: str) -> None:
        self._finished.append(receipt)
        self._tend_soon()

    async def hand_back(self, id: str) -> None:
        """If the store is out of reach, the entry comes back after its lease."""
        if id in self._receipts:
            self._returned.append(self._receipts.pop(id))
        if self._is_returning:  # That caller takes it along, and the shutdown waits.
            return
        self._is_returning = True
        while self._returned:
            async with self._one_at_a_time:
                receipts, self._returned = self._returned, []
                with suppress(Refusal):
                    await self._queue.hand_back(receipts)
        self._is_returning = False

    async def take_until_stopped(
        self, look: Callable[[Entry], Awaitable[None]]
    ) -> None:
        """Pass on each entry that nobody renews, while there is room to run it."""
        async with anyio.create_task_group() as group:
            group.start_soon(self._take, look)
            # It would otherwise take what this worker hands back, and hide it again.
            await self._run.stopping.wait()
            group.cancel_scope.cancel()

    async def _take(self, look: Callable[[Entry], Awaitable[None]]) -> None:
        in_flight = self._run.in_flight
        while True:
            entries: list[Entry] = []
            with suppress(Refusal):
                if in_flight.room > 0:
                    entries = await self._queue.take(min(in_flight.room, MAX_TAKEN))
            if entries:
                await for_each(look, entries)
            else:
                await anyio.sleep(SAVE_SOON)

    def _tend_soon(self) -> None:
        if not self._is_tending and self._run.is_serving:
            self._is_tending = True
            self._run.spawn(self._tend)

    async def _tend(self) -> None:
        """In batches, so that a task costs the queue one round trip: its offer."""
        renew_at = anyio.current_time() + RENEWAL
        while self._receipts or self._finished:
            await anyio.sleep(SAVE_SOON)
            finished, self._finished = self._finished, []
            with suppress(Refusal):  # Whoever takes one of them will finish it.
                if finished:
                    await self._queue.finish(finished)
                if self._receipts and anyio.current_time() >= renew_at:
                    await self._renew()
                    renew_at = anyio.current_time() + RENEWAL
        self._is_tending = False

    async def _renew(self) -> None:
        async with self._one_at_a_time:
            tasks = {receipt: id for id, receipt in self._receipts.items()}
            lost = await self._queue.renew(list(tasks))
        await for_each(partial(self._offer_again, tasks), lost)

    async def _offer_again(self, tasks: dict[str, str], lost: str) -> None:
        id = tasks[lost]
        receipt = await self._queue.offer(id)
        if self._receipts.get(id) == lost:
            self._receipts[id] = receipt
        else:  # It ended or was handed back meanwhile, and a taker will see which.
            await self._queue.hand_back([receipt])
