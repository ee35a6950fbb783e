"""The Rust framer beside its Python reference."""

from functools import partial
from time import perf_counter

import pytest

from arbormcp._native import REQUEST, Framer, lines
from benches.workloads import ADD, search
from tests.native import reference

LIMIT = 4 * 1024 * 1024
MESSAGES = {
    "64 small calls": [call.template() % 1000 for call in ADD[:64]],
    "one 1 MB call": [search("A line of text.\n" * 60_000, 1).template() % 1000],
}


def nanoseconds_each(work, count, seconds):
    runs, start = 0, perf_counter()
    while (elapsed := perf_counter() - start) < seconds:
        work()
        runs += 1
    return elapsed / runs / count * 1e9


@pytest.mark.parametrize("name", MESSAGES)
def test_framer(compare, name):
    messages = MESSAGES[name]
    stream, unframed = b"".join(messages), [message.rstrip() for message in messages]
    jobs = {
        "read, Rust": partial(Framer(LIMIT).feed, stream),
        "read, Python": partial(reference.frames, stream, LIMIT),
        "write, Rust": partial(lines, unframed),
        "write, Python": partial(reference.lines, unframed),
    }
    for language in ("Rust", "Python"):
        assert [f[:3] for f in jobs[f"read, {language}"]()] == [
            (REQUEST, 1000, "tools/call")
        ] * len(messages)
        assert jobs[f"write, {language}"]() == stream
    measures = {
        job: partial(nanoseconds_each, work, len(messages))
        for job, work in jobs.items()
    }
    compare(f"Framing {name}", "ns a message", measures, seconds=0.1, warm_up=0.1)
