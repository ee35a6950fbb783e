"""Checking ten times the arguments, or cutting ten times the result, is linear."""

import json
import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import pytest
from msgspec import Meta

from arbormcp import ToolError
from arbormcp._declare.arguments import Arguments
from arbormcp._declare.truncation import fit
from arbormcp._support.tuning import collector_tuned
from benches.report import Target


@dataclass
class Folder:
    size: int
    parts: "list[Folder | Page]"


@dataclass
class Page:
    number: int
    parts: "list[Folder | Page]"


def checking(hint, schema, value):
    def function(x: hint): ...

    if schema:
        schema = {"type": "object", "properties": {"x": schema}}
    recover = Arguments(function, schema=schema).recover
    raw = json.dumps({"x": value}).encode()
    return partial(recover, raw, repair=True, ignore=frozenset())


def refusing_to_cut(count):
    rows = {f"k{n}": {"id": n, "tags": ["a", "b"]} for n in range(count)}
    result = json.dumps({"content": [], "structuredContent": rows}).encode()

    def refuse():
        with pytest.raises(ToolError):
            fit(result, None, 2000)

    return refuse


# Each gives the work for `n` items of about forty bytes.
WORK = {
    "a repaired list": lambda n: checking(list[int], None, ["12345"] * 4 * n),
    "a repaired recursive union": lambda n: checking(
        list[Folder | Page], None, [{"number": "1", "parts": []}] * n
    ),
    "a pattern that backtracks": lambda n: checking(
        Annotated[str, Meta(pattern=r"(\w+ ?)*!$")], None, "a" * 40 * n + "?!"
    ),
    "a set": lambda n: checking(set[int], None, list(range(5 * n))),
    "unique objects": lambda n: checking(
        Any, {"uniqueItems": True}, [{"n": 10**30 + at} for at in range(n)]
    ),
    "a dict of records over its budget": refusing_to_cut,
}


@pytest.mark.parametrize("name", WORK)
def test_scaling_of_checks(compare, quick, name):
    def milliseconds(work, seconds):
        with collector_tuned():  # as in a running server
            start = time.process_time()
            work()
            return 1000 * (time.process_time() - start)

    costs = {
        f"{n:,} items": partial(milliseconds, WORK[name](n)) for n in (10_000, 100_000)
    }
    small, large = costs
    targets = [Target(large, small, at_most=20)]
    row = compare(f"Scaling: {name}", "ms", costs, targets, seconds=0.1, warm_up=0.1)
    [(target, ratio)] = row.ratios()
    assert quick or target.holds(ratio)
