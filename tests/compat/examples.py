"""Compares the frameworks' own example servers, on their framework and on arbormcp.

    python -m tests.compat.examples FRAMEWORK FOLDER...

FRAMEWORK is a requirement such as mcp==2.4.1, and each FOLDER is part of a checkout of
its repository, such as `examples`. Every tool, resource and prompt is tried, confined
as in `compare`. It fails if any server differs, or stops without saying why.
A value that also changes between runs of the original is no difference.
"""

import re
import sys
from collections import Counter
from pathlib import Path

from tests.compat.compare import (
    confined,
    differences,
    environment,
    observe,
    on_arbormcp,
    refusal_in,
)
from tests.compat.wire import Ended

PATIENCE = 60
RERUNS = 10
BUILDS_A_SERVER = re.compile(r"\b(MCPServer|FastMCP)(\[.*\])?\(")
# Its tools could reach out of the test, so it is only listed.
REACHES_OUT = re.compile(
    r"subprocess|pyautogui|webbrowser|httpx|urllib|aiohttp|asyncpg|phue|atproto|socket"
)
# Merely starting it could, so it is left alone.
STARTS_BY_REACHING_OUT = re.compile(r"auth\.providers|Popen|create_proxy\([A-Z\"]")
# Loads a file without its `__main__` block, which is often a client or binds a port.
LAUNCHER = """
import importlib, os, pathlib, sys

def server():
    path = pathlib.Path(os.environ["EXAMPLE"])
    top = path.parent
    while (top / "__init__.py").exists():
        top = top.parent
    sys.path[:0] = [str(top), str(path.parent)]
    name = ".".join(path.with_suffix("").relative_to(top).parts)
    members = vars(importlib.import_module(name))
    for name in ("mcp", "server", "app", *members):
        if type(members.get(name)).__name__ in ("FastMCP", "MCPServer"):
            return members[name]
    return members["build_server"]()

server().run("stdio")
"""


def excused(ours, theirs, again):
    """`ours`, with their value wherever two runs of the original disagree."""
    if theirs == again:
        return ours
    runs = ours, theirs, again
    if all(isinstance(run, dict) for run in runs):
        shared = ours.keys() & theirs.keys() & again.keys()
        return ours | {key: excused(*(run[key] for run in runs)) for key in shared}
    if all(isinstance(run, list) and len(run) == len(theirs) for run in runs):
        return [excused(*items) for items in zip(*runs, strict=True)]
    for kind in (int | float, str):
        if all(isinstance(run, kind) for run in runs):
            return theirs
    return ours


def verdict(programs, example):
    """One word for how the example fares, and the details."""
    if STARTS_BY_REACHING_OUT.search(example.read_text()):
        return "not started", ""
    calls = [] if REACHES_OUT.search(example.read_text()) else None
    with confined() as env:
        launcher = Path(env["HOME"], "launcher.py")
        launcher.write_text(LAUNCHER)
        env["EXAMPLE"] = str(example.resolve())
        own = [programs / "python", launcher]
        try:
            theirs = observe(own, env, calls, PATIENCE)
        except Ended:
            return "unloadable", ""
        try:
            ours = observe(*on_arbormcp(programs, launcher, [], env), calls, PATIENCE)
        except Ended as ended:
            refusal = refusal_in(ended)
            return ("refused", refusal) if refusal else ("stopped", str(ended))
        # A rounded time can be the same in a few runs, and differ in the next.
        for _ in range(RERUNS):
            if theirs == ours:
                break
            ours = excused(ours, theirs, observe(own, env, calls, PATIENCE))
    found = differences(theirs, ours)
    return ("differs", "\n  ".join(["", *found])) if found else ("agrees", "")


def main(framework, *places):
    programs = environment(re.sub(r"[^\w.]+", "-", framework), framework)
    counts = Counter()
    for place in map(Path, places):
        for example in [place] if place.is_file() else sorted(place.rglob("*.py")):
            if BUILDS_A_SERVER.search(example.read_text()):
                word, details = verdict(programs, example)
                counts[word] += 1
                print(word, example, details, flush=True)
    print(dict(counts))
    return int(bool(counts["differs"] or counts["stopped"]))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
