"""Tool search over GitHub's API: its speed, accuracy and the size of its listing."""

from statistics import median, quantiles
from time import perf_counter

import anyio

from arbormcp.testing import Client
from tests.extensions.github_search import (
    found_among_five,
    github,
    listing_tokens,
    queries,
)
from tests.openapi import corpus
from tests.support import Child, call, request


def milliseconds(child, query):
    """From writing the request to a real process, to having parsed its reply."""
    start = perf_counter()
    reply = child.ask(call("search_tools", {"query": query}))
    elapsed = perf_counter() - start
    assert reply["result"]["structuredContent"]["tools"]
    return elapsed * 1000


def test_search_time(compare, note):
    """Each round has a new process, so that no server is asked a query twice."""
    corpus.fetch()
    firsts, slow = [], []

    def median_query(_):
        with Child("-m", "tests.extensions.github_search") as child:
            child.ask(request("server/discover"))
            firsts.append(milliseconds(child, "meta_root"))
            times = [milliseconds(child, query) for _, query in queries("held-out")]
        slow.append(quantiles(times, n=20)[-1])
        return median(times)

    title = "Searching GitHub's 1,234 tools over stdio"
    row = compare(title, "ms", {"median query": median_query}, warm_up=0)
    others = {"95th percentile": median(slow), "first, with indexing": median(firsts)}
    note("Slower searches", "ms", others)
    assert row.medians["median query"] < 5


def test_search_accuracy_and_listing(note):
    async def measure():
        async with Client(github(tool_search=True)) as client:
            halves = "held-out", "practice"
            found = {half: await found_among_five(client, half) for half in halves}
            return found, await listing_tokens(client)

    corpus.fetch()
    found, tokens = anyio.run(measure)
    note("Model-labelled queries found among the first five", "of 100", found)
    note("tools/list with tool search", "tokens, as bytes ÷ 4", {"ours": tokens})
    assert found["held-out"] >= 80
    assert tokens < 1000
