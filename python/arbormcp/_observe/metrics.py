"""Counts the records for Prometheus, and serves `/metrics`.

With several workers, prometheus_client keeps each one's values in files of a shared
folder, and whichever worker is scraped adds them up.
"""

import os
import re
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from arbormcp._core.call.call import Call
from arbormcp._core.call.peer import Peer
from arbormcp._core.methods.extension import Extension, HTTPRoute, Receive, Scope, Send
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Definition
from arbormcp._loops.tasks import background
from arbormcp._wire.errors import DefinitionError, StartupError, missing_extra

from .record import BUCKETS, OTHER, AuditRecord
from .shared_metrics import FOLDER_VARIABLE

try:
    import prometheus_client as prometheus
    from prometheus_client import multiprocess
    from prometheus_client.exposition import choose_encoder
except ImportError:
    raise StartupError(missing_extra("Metrics (MCP_METRICS)", "metrics")) from None

PATH = "/metrics"
# The names of all tools show there, also of those that a caller may not see.
SCOPES = frozenset(["metrics"])
# How old another worker's gauges may be.
SAMPLE_SECONDS = 0.25
MAX_NAMES = 10_000
# Counting this many calls in a row costs half as much as counting each as it ends.
BATCH = 100

_GAUGE_FILE = re.compile(r"gauge_live[a-z]+_(\d+)\.db")


class Series:
    """The calls with the same labels."""

    def __init__(
        self, calls: prometheus.Counter, durations: prometheus.Histogram | None
    ) -> None:
        self.uncounted: list[float] = []  # The seconds of each.
        self._calls = calls
        self._durations = durations

    def count(self) -> None:
        self._calls.inc(len(self.uncounted))
        if self._durations is not None:
            for seconds in self.uncounted:
                self._durations.observe(seconds)
        self.uncounted.clear()


class Metrics(Extension):
    name = "The metrics"

    def __init__(self, run: ServerRun, methods: Container[str]) -> None:
        self._run = run
        self._methods = methods
        self._registry = prometheus.CollectorRegistry()
        self._series: dict[tuple[str | None, str | None, str, bool], Series] = {}
        # Another worker may be scraped, or this one killed, so a worker counts at once.
        self._batch = 1 if FOLDER_VARIABLE in os.environ else BATCH
        self._names: set[str] = set()
        self._servers: set[str] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._declare()
        async with background() as group:
            if FOLDER_VARIABLE in os.environ:
                group.start_soon(self._keep_sampling)
            yield

    def _declare(self) -> None:
        """Only in a process that serves, since the others' gauges would count too."""
        gauge = partial(prometheus.Gauge, registry=self._registry)
        self._calls = prometheus.Counter(
            "mcp_calls",
            "Calls and refusals, by how they ended.",
            ["method", "name", "outcome"],
            registry=self._registry,
        )
        self._durations = prometheus.Histogram(
            "mcp_call_duration_seconds",
            "The time from a request to its reply, or from a task's start to its end.",
            ["method", "name"],
            buckets=(0.001, 0.005, *BUCKETS),
            registry=self._registry,
        )
        self._in_flight = gauge(
            "mcp_calls_in_flight",
            "Calls that are running, besides tasks.",
            multiprocess_mode="livesum",
        )
        self._tasks = gauge(
            "mcp_tasks_running", "Tasks that are running.", multiprocess_mode="livesum"
        )
        self._up = gauge(
            "mcp_server_up",
            "0 while this mounted server is down or starting in any worker.",
            ["server"],
            multiprocess_mode="livemin",
        )

    def read(self, record: AuditRecord, call: Call | None) -> None:
        stage = record.task
        if stage == "paused" or (stage == "started" and record.outcome == "ok"):
            return  # The call counts once, when its task ends.
        # Only labels are keys, so a record whose own words are one needs no more.
        as_recorded = record.method, record.name, record.outcome, call is not None
        series = self._series.get(as_recorded) or self._series_for(record, call)
        series.uncounted.append(record.seconds)
        if len(series.uncounted) >= self._batch:
            series.count()

    def _series_for(self, record: AuditRecord, call: Call | None) -> Series:
        method, name = record.method or OTHER, ""
        if call is not None:
            if call.definition is not None:
                name = self._name_of(call.definition, record)
            else:
                name = OTHER if record.name else ""
                if call.is_mcp and method not in self._methods:
                    method = OTHER
        key = method, name, record.outcome, call is not None
        if key not in self._series:
            durations = None if call is None else self._durations.labels(method, name)
            self._series[key] = Series(self._calls.labels(*key[:3]), durations)
        return self._series[key]

    def _name_of(self, definition: Definition, record: AuditRecord) -> str:
        """A source may make a definition of any name or URI that a caller sends.

        So one that the registry lacks has to be a tool or prompt that has worked.
        """
        key = definition.key
        if key in self._names:
            return key
        is_real = key in self._run.registry.tables[definition.kind] or (
            definition.kind in ("tool", "prompt") and record.outcome == "ok"
        )
        if not is_real or len(self._names) >= MAX_NAMES:
            return OTHER
        self._names.add(key)
        return key

    # Gauges are sampled, which costs a call nothing.

    async def _keep_sampling(self) -> None:
        while True:
            self._sample()
            await anyio.sleep(SAMPLE_SECONDS)

    def _sample(self) -> None:
        calls = [call for call in self._run.in_flight.calls if call.admitted]
        tasks = sum(call.detached for call in calls)
        self._in_flight.set(len(calls) - tasks)
        self._tasks.set(tasks)
        states: dict[str, bool] = {}
        for source in self._run.catalog.sources:
            states.update(source.servers_up())
        for name, is_up in states.items():
            self._up.labels(name).set(is_up)
        for name in self._servers - states.keys():
            if FOLDER_VARIABLE in os.environ:  # The library cannot take one out there.
                self._up.labels(name).set(float("nan"))
            else:
                self._up.remove(name)
        self._servers = set(states)

    def check(self, definition: Definition) -> None:
        if definition.kind == "route" and definition.name.endswith(f" {PATH}"):
            raise DefinitionError(
                f"The route {definition.name!r} is on the path that MCP_METRICS "
                "serves. Choose another path."
            )

    def http_route(self, method: str, path: str) -> HTTPRoute | None:
        if path != PATH or method != "GET":
            return None
        # Prometheus comes by IP address, and a web page has no credentials.
        return HTTPRoute(self._serve, public=False, guarded=False)

    async def _serve(
        self, peer: Peer, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if peer.principal is not None:
            peer.authorize(SCOPES)
        self._sample()
        for series in self._series.values():
            if series.uncounted:
                series.count()
        encode, media_type = choose_encoder(peer.headers.get("accept", ""))
        body = await self._run.services.threads.call(encode, self)
        headers = [
            (b"content-type", media_type.encode()),
            (b"content-length", b"%d" % len(body)),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def collect(self) -> list[prometheus.Metric]:
        """Ours, and those that the program has declared itself."""
        folder = os.environ.get(FOLDER_VARIABLE)
        if folder is None:
            return [*self._registry.collect(), *prometheus.REGISTRY.collect()]
        _forget_gauges_of_the_dead(folder)
        workers = multiprocess.MultiProcessCollector(None, folder)  # type: ignore[no-untyped-call]
        families: list[prometheus.Metric] = list(workers.collect())  # type: ignore[no-untyped-call]
        for family in families:  # NaN marks a server that is mounted no more.
            family.samples = [one for one in family.samples if one.value == one.value]
        return families


def _forget_gauges_of_the_dead(folder: str) -> None:
    """Their counters stay, so that no total falls when a worker is replaced."""
    if os.name != "posix":  # Signal 0 would be a Ctrl-C.
        return
    for file in filter(None, map(_GAUGE_FILE.fullmatch, os.listdir(folder))):
        try:
            os.kill(int(file[1]), 0)
        except (ProcessLookupError, PermissionError):
            # Another worker may be removing it too.
            with suppress(FileNotFoundError):
                multiprocess.mark_process_dead(file[1], folder)  # type: ignore[no-untyped-call]
