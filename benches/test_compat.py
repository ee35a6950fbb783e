"""A ported tool beside the same tool declared the arbormcp way."""

import pytest

from benches.drivers import StdioLoad
from benches.report import Target
from benches.servers import launch
from benches.workloads import ADD, SEARCH

DIALECTS = {"ported-mcp": "mcp 2.4", "ported-fastmcp": "fastmcp 4.2"}


@pytest.mark.parametrize(
    ("title", "calls", "in_flight"),
    [("async add", ADD, 64), ("async add", ADD, 1), ("search", SEARCH, 64)],
)
def test_ported_rate(compare, stack, title, calls, in_flight):
    processes = {"ours": stack.enter_context(launch("ours"))}
    for name, dialect in DIALECTS.items():
        processes[name] = stack.enter_context(launch("ported", BENCH_DIALECT=dialect))
    loads = {name: StdioLoad(one, calls, 1) for name, one in processes.items()}
    for load in loads.values():
        load(0)  # start-up is over before anything is timed
        load.in_flight = in_flight
    compare(
        f"stdio, {in_flight} in flight, ported {title}",
        "calls a second",
        loads,
        [Target(name, "ours", at_least=0.8) for name in DIALECTS],
        warm_up=0.3,
    )
