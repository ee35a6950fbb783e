"""`arbormcp check`: find mistakes, costs and breaking changes before clients do."""

import sys
import warnings
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

import anyio

from arbormcp._contract.changes import changes
from arbormcp._contract.file import (
    SECTIONS,
    as_listed,
    contract_of,
    read_contract,
    require_replaceable,
    write_contract,
)
from arbormcp._contract.host_warnings import host_warnings, tokens
from arbormcp._log.hidden_characters import escape_hidden
from arbormcp._server import inspection
from arbormcp._server.advice import NOTHING_DECLARED
from arbormcp._server.server import Server
from arbormcp._support.settings import setting
from arbormcp._support.spelling import misspelt_variables
from arbormcp._wire.errors import Error
from arbormcp._wire.messages import Json
from arbormcp.testing import Client

from .options import UsageError, export_flags, given_flags
from .session import Session, ask, fetch_listing
from .targets import is_foreign, load
from .terminal import counted, one_line, recording_warnings, warn

_VERDICTS = ("breaks", "warning", "ok")


def main(options: Namespace) -> int:
    """Report on the target. Only a check that passes saves a contract."""
    if options.declared_only and options.against is None:
        raise UsageError("--declared-only needs --against.")
    export_flags(options)
    saved = None
    if options.against is not None:
        saved = read_contract(Path(options.against).expanduser())
    if options.save is not None:
        require_replaceable(Path(options.save).expanduser())

    with recording_warnings() as said:
        current, caveat = _examine(options)
        for warning in (*_host_warnings(current, options.name), *misspelt_variables()):
            warn(warning)
        if not caveat and _is_empty(current):
            warn(NOTHING_DECLARED)
    print(_summary(current, len(said)))
    if caveat:
        print(caveat)

    tools = [as_listed(tool) for tool in current["tools"] if not tool.get("hidden")]
    passed = not (options.strict and said)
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
        inspection.defer_to_environment(server, given_flags(options))
        inspection.check_start(server)
        if options.save is None and options.against is None:
            listing = inspection.declared_listing(server)
            inspection.add_tool_search(server, listing)
            return listing, _caveat(server, listing)
        return contract_from_inside(server, options.timeout), None


def contract_from_inside(server: Server, timeout: float) -> Json:
    """Start the server in this process, list it and stop it. Raises `Error`."""

    async def start_and_list() -> Json:
        with anyio.move_on_after(timeout):
            async with Client(server) as client:
                connection = client._connected()
                listing = inspection.declared_listing(server)
                for one in SECTIONS:
                    listed = await connection.list_all(one.method, one.member)
                    listing[one.member] = inspection.with_declared(server, one, listed)
                return listing
        raise Error(f"The server had not finished after {timeout:g} s (--timeout).")

    # Or the tools of a mounted server that is slow or down would just be missing.
    inspection.require_remotes(server)
    listing = anyio.run(start_and_list, backend=setting("MCP_BACKEND"))
    return contract_of(listing, seen_from_inside=True)


def _caveat(server: Server, listing: Json) -> str | None:
    if inspection.has_plugins(server):
        return "Plugins were not started; `arbormcp list` shows what they add."
    if _is_empty(listing) and inspection.has_parts(server):
        return "Nothing was started; `arbormcp list` shows what starting adds."
    if inspection.has_remotes(server):
        return "Remote servers were not started; `arbormcp list` shows what they add."
    return None


def _is_empty(listing: Json) -> bool:
    return not any(listing[section.member] for section in SECTIONS)


async def _from_outside(session: Session) -> Json:
    contract = contract_of(await fetch_listing(session), seen_from_inside=False)
    # Tried here, where a malformed schema is reported as the server's fault.
    _host_warnings(contract, None)
    return contract


def _host_warnings(contract: Json, name: str | None) -> list[str]:
    name = name or contract["server"].get("name") or "server"
    instructions = contract.get("instructions") or ""
    return list(host_warnings(name, instructions, contract["tools"]))


def _summary(contract: Json, warning_count: int) -> str:
    server = contract["server"]
    resources = len(contract["resources"]) + len(contract["resourceTemplates"])
    counts = [
        counted(len(contract["tools"]), "tool"),
        counted(resources, "resource"),
        counted(len(contract["prompts"]), "prompt"),
        counted(warning_count, "warning"),
    ]
    title = f"{server.get('name', '')} {server.get('version', '')}"
    return one_line(f"{title}: {', '.join(counts)}.")


def _report_costs(tools: list[Json], max_tokens: str | None) -> bool:
    """Print each tool's tokens, dearest first. False if they are too many."""
    costs = [(tokens(tool), tool["name"]) for tool in tools]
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
        print(escape_hidden(f"{verdict}: {text}".replace("\n", "\\n")))
    verdicts = [change.verdict for change in found]
    breaks, cautions = verdicts.count("breaks"), verdicts.count("warning")
    counts = f"{counted(breaks, 'breaking change')}, {counted(cautions, 'warning')}"
    print(one_line(f"Against {options.against}: {counts}."))
    return not (breaks or (options.strict and cautions))
