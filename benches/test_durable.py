"""Durable tasks on Redis: their rate, the cost of many that wait, and faults."""

import os
from collections import deque
from time import perf_counter

import msgspec
import pytest

from benches.drivers import Pipe
from benches.report import Target
from benches.servers import CORES, launch
from tests.support import call, request, text_of
from tests.support.faults import REDIS_FAULTS, WORKER_FAULTS, run_trial
from tests.support.fleet import TASKS
from tests.support.stores import started

IN_FLIGHT = 64
BATCH = 256


@pytest.fixture
def redis(stack, tmp_path):
    """On the load generator's core, and without persistence."""
    os.sched_setaffinity(0, CORES[:1])
    return started(stack, tmp_path / "redis")


def ask_all(pipe, messages):
    """The results of `messages`, in their order."""
    unsent, results = deque(enumerate(messages)), {}
    while len(results) < len(messages):
        room = IN_FLIGHT - (len(messages) - len(unsent) - len(results))
        some = [unsent.popleft() for _ in range(min(room, len(unsent)))]
        lines = (msgspec.json.encode(one | {"id": id}) + b"\n" for id, one in some)
        for reply in pipe.exchange(b"".join(lines)):
            assert reply.error is None, reply.error
            if reply.id is not None:
                results[reply.id] = msgspec.json.decode(reply.result)
    return [results[id] for id in range(len(messages))]


def start_tasks(pipe, tool, number):
    """Gives each task's id, with the text that it must end with."""
    calls = [call(tool, {"a": a, "b": 1}, capabilities=TASKS) for a in range(number)]
    tasks = ask_all(pipe, calls)
    return {task["taskId"]: str(a + 1) for a, task in enumerate(tasks)}


def collect(pipe, expected):
    while expected:
        polls = [
            request("tasks/get", {"taskId": id}, capabilities=TASKS) for id in expected
        ]
        for task in ask_all(pipe, polls):
            if task["status"] != "working":
                assert text_of(task) == expected.pop(task["taskId"])


def test_rate_of_durable_tasks(available, compare, stack, redis):
    """Each task is started, run, and polled until its result has been read."""

    def load(peer, database):
        url = f"{redis.url}/{database}"
        pipe = Pipe(stack.enter_context(launch(f"durable_{peer}", MCP_STORE_URL=url)))

        def rate(seconds):
            began, done = perf_counter(), 0
            while perf_counter() - began < seconds:
                collect(pipe, start_tasks(pipe, "add", BATCH))
                done += BATCH
            return done / (perf_counter() - began)

        return rate

    peers = available(["ours", "fastmcp"])
    compare(
        "Durable tasks on Redis, stdio, 64 requests in flight",
        "tasks a second",
        {peer: load(peer, database) for database, peer in enumerate(peers)},
        [Target("ours", "fastmcp", at_least=3)],
        seconds=1.5,
    )


def test_scaling_with_waiting_tasks(compare, quick, stack, redis):
    """One process accepts them and hands them back, and the next runs them."""

    def milliseconds(number):
        redis.command("FLUSHALL")
        settings = {"MCP_STORE_URL": redis.url, "MCP_MAX_IN_FLIGHT": 2 * number}
        first = {"BENCH_FIRST_START": 1, "MCP_GRACE_PERIOD": 0.001}
        with launch("durable_ours", **settings, **first) as process:
            pipe = Pipe(process)
            ask_all(pipe, [request("tools/list")])
            began = perf_counter()
            expected = start_tasks(pipe, "add_after_a_restart", number)
            process.terminate()
            assert process.wait() == 0
            spent = perf_counter() - began
        with launch("durable_ours", MCP_STORE_URL=redis.url) as process:
            pipe = Pipe(process)
            [result] = ask_all(pipe, [call("seconds_to_run", {"count": number})])
            collect(pipe, expected)
        return (spent + result["structuredContent"]) * 1000

    few = 100 if quick else 1000
    small, large = f"{few:,} tasks", f"{10 * few:,} tasks"
    row = compare(
        "Scaling: durable tasks accepted, handed back and run by the next start",
        "ms",
        {small: lambda _: milliseconds(few), large: lambda _: milliseconds(10 * few)},
        [Target(large, small, at_most=12)],
        rounds=3,
        warm_up=0,
    )
    [(target, ratio)] = row.ratios()
    assert quick or target.holds(ratio)


def test_ten_thousand_tasks_under_two_hundred_faults(quick, note, tmp_path):
    faults = [*WORKER_FAULTS * 8, *["freeze"] * 4, *REDIS_FAULTS]
    faults = faults[-12:] if quick else faults * 5
    tasks, began = 50 * len(faults), perf_counter()
    history = run_trial(tmp_path, seed=1, tasks=tasks, faults=faults)
    figures = history.summary() | {"seconds": perf_counter() - began}
    note("Durable tasks and once calls under faults", "count", figures)
    assert history.violations() == []
    assert len(history.accepted) == tasks
