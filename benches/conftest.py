"""`pytest benches` measures and prints a table. It needs Linux, two cores and wrk."""

import os
from contextlib import ExitStack

import pytest

from benches import report, servers

# Until its compiler has done, Node shows a third of its rate.
NODE_WARM_UP = 5.0

ROWS, CHARTED, SKIPPED = [], [], {}


def pytest_addoption(parser):
    add = parser.getgroup("benches").addoption
    add(
        "--quick",
        action="store_true",
        help="one short round of everything, as a smoke test",
    )
    add(
        "--peers",
        default="",
        help="some of ours,bare,official,fastmcp,typescript,rmcp,go,"
        "relay,mcp_proxy,contextforge",
    )
    add("--against", metavar="COMMIT", help="measure that commit beside this tree")
    add("--soak", action="store_true", help="run the soak too")
    add("--chart", action="store_true", help="write docs/performance.svg")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.is_relative_to(servers.ROOT / "benches"):
            item.add_marker(pytest.mark.timeout(1800))  # the first run builds the peers
            item.add_marker(
                pytest.mark.skipif(
                    not servers.CORES, reason="the benchmarks need Linux"
                )
            )


@pytest.fixture
def quick(request):
    return request.config.getoption("quick")


@pytest.fixture
def stack():
    """Holds a test's servers, and frees the cores after it."""
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, servers.CORES)
        yield stack


@pytest.fixture
def available(request):
    """Narrows a list of peers to those that were asked for and can be installed."""
    wanted = {
        name.strip().lower() for name in request.config.getoption("peers").split(",")
    } - {""}

    def is_ready(peer):
        family = peer.partition("-")[0]
        if wanted and not wanted & {peer, family}:
            return False
        try:
            servers.command_line(peer)
        except servers.Unavailable as reason:
            SKIPPED[peer] = reason
        return peer not in SKIPPED

    return lambda peers: (
        [*filter(is_ready, peers)]
        or pytest.skip("none of this row's peers is available")
    )


@pytest.fixture
def compare(benchmark, quick):
    """Runs each `measure(seconds)` in turn, round after round, and adds a row."""

    def compare(
        title,
        unit,
        measures,
        targets=(),
        *,
        rounds=5,
        seconds=0.4,
        warm_up=1.0,
        chart=False,
    ):
        if quick:
            rounds, seconds, warm_up = 1, 0.1, warm_up and 0.01
        row = report.Row(title, unit, {name: [] for name in measures}, [*targets])

        def one_round():
            for name, measure in measures.items():
                row.samples[name].append(measure(seconds))

        if warm_up:
            for name, measure in measures.items():
                is_node = name == "typescript" and not quick
                measure(NODE_WARM_UP if is_node else warm_up)
        benchmark.group = "length of a round; the figures are in the table of medians"
        benchmark.extra_info.update(unit=unit, samples=row.samples)
        benchmark.pedantic(one_round, rounds=rounds)
        ROWS.append(row)
        CHARTED.extend([row] if chart else [])
        return row

    return compare


@pytest.fixture
def note():
    """Adds single measurements to the table."""
    return lambda title, unit, figures: ROWS.append(
        report.Row(title, unit, {k: [v] for k, v in figures.items()})
    )


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        terminalreporter.section("medians, with the lowest and highest round")
        terminalreporter.line("\n".join(report.table(ROWS)))
    for peer, reason in SKIPPED.items():
        terminalreporter.line(f"SKIPPED {peer}: {reason}", yellow=True)
    if CHARTED and config.getoption("chart"):
        (servers.ROOT / "docs/performance.svg").write_text(report.chart(CHARTED))
