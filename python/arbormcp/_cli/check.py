"""`arbormcp check`: find mistakes, costs and breaking changes before clients do."""

import sys
import warnings
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from arbormcp._client.messages import Json
from arbormcp._gateway.mounts import places
from arbormcp._lifecycle.parts import Use, in_starting_order
from arbormcp._server.runnable import make_plan
from arbormcp._server.server import Server
from arbormcp._support.settings import GROUPS, setting
from arbormcp._support.spelling import misspelt_variables

from . import flags, host_limits
from .asking import ask
from .contract.changes import changes
from .contract.file import (
    contract_of,
    read_contract,
    require_replaceable,
    write_contract,
)
from .contract.inside import (
    add_tool_search,
    as_listed,
    declared_listing,
    started_listing,
)
from .launching import is_foreign
from .listing import SECTIONS, fetch_listing
from .options import UsageError
from .session import Session
from .targets import load
from .terminal import counted, harmless, note, one_line

_VERDICTS = ("breaks", "warning", "ok")


def main(options: Namespace) -> int:
    """Report on the target. Only a check that passes saves a contract."""
    if options.declared_only and options.against is None:
        raise UsageError("--declared-only needs --against.")
    flags.export(options)
    saved = None
    if options.against is not None:
        saved = read_contract(Path(options.against).expanduser())
    if options.save is not None:
        require_replaceable(Path(options.save).expanduser())

    current, caveat = _examine(options)
    tools = [as_listed(tool) for tool in current["tools"] if not tool.get("hidden")]
    doubts = _doubts(current, options.name)
    if not caveat and _is_empty(current):
        doubts.append("The server declares nothing.")
    doubts.extend(misspelt_variables())
    for doubt in doubts:
        note("warning: " + one_line(doubt))
    count = len(doubts) + options.loading_warnings
    print(_summary(current, count))
    if caveat:
        print(caveat)

    passed = not (options.strict and count)
    # Scripts use --strict, and read the summary alone.
    if options.max_tokens or not options.strict:
        passed &= _report_costs(tools, options.max_tokens)
    if saved is not None:
        passed &= _report_changes(saved, current, options)
    if options.save is not None and passed:
        write_contract(Path(options.save).expanduser(), current)
        print(one_line(f"Saved the contract to {options.save}."))
    elif options.save is not None:
        print(one_line(f"{options.save} was not written, since the check failed."))
    return int(not passed)


def _examine(options: Namespace) -> tuple[Json, str | None]:
    """The target's listing, and a sentence on what that may lack."""
    if is_foreign(options):
        return ask(options, _from_outside), None
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        # Said later, with the rest.
        warnings.filterwarnings("ignore", "Some hosts refuse")
        server = load(options.target, options)
        flags.impose(options, server)
        plugins = [
            part for part in in_starting_order(server._node) if isinstance(part, Use)
        ]
        for plugin in plugins:
            plugin.checked_config()
        _check_settings(server)
        if options.save is None and options.against is None:
            listing = declared_listing(server)
            add_tool_search(server, listing)
            return listing, _caveat(server, listing, bool(plugins))
        listing = started_listing(server, options.timeout)
    return contract_of(listing, seen_from_inside=True), None


def _caveat(server: Server, listing: Json, has_plugins: bool) -> str | None:
    if has_plugins:
        return "Plugins were not started; `arbormcp list` shows what they add."
    if _is_empty(listing) and (server._node.parts or server._node.registry.all()):
        return "Nothing was started; `arbormcp list` shows what starting adds."
    if any(places(server._node)):
        return "Remote servers were not started; `arbormcp list` shows what they add."
    return None


def _is_empty(listing: Json) -> bool:
    return not any(listing[section.member] for section in SECTIONS)


async def _from_outside(session: Session) -> Json:
    contract = contract_of(await fetch_listing(session), seen_from_inside=False)
    # Tried here, where a malformed schema is reported as the server's fault.
    _doubts(contract, None)
    return contract


def _check_settings(server: Server) -> None:
    """Do all that `run` does before it starts anything."""
    for one in GROUPS["server"]:
        setting(one.variable)
    http = make_plan(None, None, None, None, False).http
    if http is None:
        server._launcher.build_engine(1)
        return
    from arbormcp._transport.http_servers.listener import _check_tls
    from arbormcp._transport.http_servers.servers import check_http_server

    server._launcher.build_engine(http.workers)
    check_http_server(http, asyncio=setting("MCP_BACKEND") == "asyncio")
    _check_tls(http)
    server.http_app(http)


def _doubts(contract: Json, name: str | None) -> list[str]:
    name = name or contract["server"].get("name") or "server"
    instructions = contract.get("instructions") or ""
    return list(host_limits.doubts(name, instructions, contract["tools"]))


def _summary(contract: Json, doubts: int) -> str:
    server = contract["server"]
    resources = len(contract["resources"]) + len(contract["resourceTemplates"])
    counts = [
        counted(len(contract["tools"]), "tool"),
        counted(resources, "resource"),
        counted(len(contract["prompts"]), "prompt"),
        counted(doubts, "warning"),
    ]
    title = f"{server.get('name', '')} {server.get('version', '')}"
    return one_line(f"{title}: {', '.join(counts)}.")


def _report_costs(tools: list[Json], max_tokens: str | None) -> bool:
    """Print each tool's tokens, dearest first. False if they are too many."""
    costs = [(host_limits.tokens(tool), tool["name"]) for tool in tools]
    total = sum(cost for cost, _ in costs)
    if costs:
        print("\nTokens, estimated as the UTF-8 bytes of compact JSON / 4")
        for cost, name in sorted(costs, key=lambda one: (-one[0], one[1])):
            print(f"{cost:9,}  {one_line(name)}")
        print(f"{total:9,}  in all")
    if max_tokens is not None and total > int(max_tokens):
        print(f"That is over --max-tokens {int(max_tokens)}.")
        return False
    return True


def _report_changes(saved: Json, current: Json, options: Namespace) -> bool:
    """Print each change, the worst first. False if they fail the check."""
    found = changes(saved, current, declared_only=options.declared_only)
    print()
    for verdict, text in sorted(found, key=lambda one: _VERDICTS.index(one.verdict)):
        print(harmless(f"{verdict}: {text}".replace("\n", "\\n")))
    verdicts = [change.verdict for change in found]
    breaks, cautions = verdicts.count("breaks"), verdicts.count("warning")
    counts = f"{counted(breaks, 'breaking change')}, {counted(cautions, 'warning')}"
    print(one_line(f"Against {options.against}: {counts}."))
    return not (breaks or (options.strict and cautions))
