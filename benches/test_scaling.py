"""Ten times the input costs about ten times the time. The bounds allow for noise."""

from functools import partial

import pytest

from benches.drivers import StdioLoad
from benches.report import Target
from benches.servers import launch
from benches.workloads import ADD, listing, search


@pytest.fixture
def scales(compare, quick):
    def check(title, measures, at_most):
        """`measures` gives calls a second for the small case and then the large one."""
        costs = {
            name: lambda seconds, rate=rate: 1e6 / rate(seconds)
            for name, rate in measures.items()
        }
        small, large = costs
        row = compare(
            title,
            "µs a call",
            costs,
            [Target(large, small, at_most=at_most)],
            seconds=0.3,
            warm_up=0.3,
        )
        [(target, ratio)] = row.ratios()
        assert quick or target.holds(ratio)

    return check


def with_tools(stack, count):
    return stack.enter_context(launch("ours", BENCH_TOOLS=count))


def test_scaling_with_message_size(scales, stack):
    loads = {
        f"{kb:,} kB": StdioLoad(with_tools(stack, 0), [search("x" * kb * 1000, 1)], 1)
        for kb in (100, 1000)
    }
    scales("Scaling: a message echoed", loads, at_most=15)


def test_scaling_of_listing(scales, stack):
    loads = {
        f"{n:,} tools": StdioLoad(with_tools(stack, n), [listing(n)], 1)
        for n in (100, 1000)
    }
    scales("Scaling: tools/list", loads, at_most=15)


def test_scaling_of_calls(scales, stack):
    loads = {
        f"{n:,} tools": StdioLoad(with_tools(stack, n), ADD, 64) for n in (100, 1000)
    }
    scales("Scaling: async add, 64 in flight", loads, at_most=1.2)


def test_scaling_of_start(scales, stack):
    def starts_a_second(count, _):
        with launch("ours", BENCH_TOOLS=count) as process:
            return StdioLoad(process, [listing(count)], 1)(0)

    measures = {f"{n:,} tools": partial(starts_a_second, n) for n in (100, 1000)}
    scales("Scaling: start to first listing", measures, at_most=10)
