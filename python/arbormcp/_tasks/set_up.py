"""Tells one set-up of a server from another of the same name.

Two that differ in their program, folder, arguments or credentials may act for different
accounts. They share the default file, but each has its own queue and its own `once:`
keys there. So neither runs the other's tasks unasked, or is given its `once` results.

A rotated token also makes a new set-up, which has to find the tasks of the old one. It
may when a client names a task that is older than the set-up itself. Two accounts that
are in use side by side have both been seen before, so each finds only its own.

But nothing tells a rotated token from the token of an account that is new here. So such
a task can be read or cancelled, and runs on only after the user's yes. Until then it is
shown as asking for that, and its record stays as its own set-up left it.
"""

import os
import re
import sys
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from arbormcp._core.call.call import Call
from arbormcp._store.store import FORMAT, Store, read_record
from arbormcp._support.settings import SETTINGS
from arbormcp._support.signing import digest
from arbormcp._wire.errors import ToolError

from .record import Record

# From its last start. After that it counts as a new one.
REMEMBERED_FOR = 400 * 86_400

# The key of the question whether a task of another set-up is to go on.
GO_ON = "arbormcp-go-on"
NOT_RESUMED = (
    "The task was begun when this server had other credentials or settings, and has "
    "not gone on. It is kept for the server as it was."
)

# Our own settings are for tuning, but for those that decide which calls may run.
_RESTRICTIONS = {"MCP_TOOLS", "MCP_READ_ONLY", "MCP_CONFIRM"}

# The words with which a variable says who acts, or on what. Other variables do not
# count: terminals, hosts and deploys set ones of their own, which differ at the next
# start, and that start must find its tasks again.
_NAMES_AN_ACCOUNT = re.compile(
    r"""
    (^|_)( \w*(KEY|TOKEN|SECRET|PASSWORD|USER|HOST|DATABASE) | PAT | PASS | CREDENTIALS?
      | USERNAME | LOGIN | EMAIL | ACCOUNT | TENANT | ORG | ORGANI[SZ]ATION | TEAM
      | WORKSPACE | PROJECT | REPO | PROFILE | REGION | BUCKET | STAGE | ENVIRONMENT
      | OWNER | UR[LI] | ENDPOINT | DOMAIN | DSN | DB | CONNECTION_STRING | KUBECONFIG
    )(_|$)
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Such words in the variables of a terminal or a host are not about the server.
_OF_THE_LAUNCHER = re.compile(
    r"(CLAUDE|CODEX|CURSOR|VSCODE|ITERM|KITTY|STARSHIP|XDG|NPM)_", re.IGNORECASE
)


class _Seen(msgspec.Struct):
    """The record `set-up:<digest>`."""

    format: int
    first: float


class SetUp:
    """That of this process."""

    def __init__(self) -> None:
        self.digest = _digest()
        self._first_seen = time.time()

    async def register(self, store: Store) -> None:
        """Raises a `Refusal`."""
        key = f"set-up:{self.digest}"
        if stored := await store.get(key):
            self._first_seen = read_record(stored, _Seen).first
        seen = msgspec.json.encode(_Seen(FORMAT, self._first_seen))
        await store.put(key, seen, REMEMBERED_FOR)

    def may_reach(self, record: Record) -> bool:
        return record.set_up == self.digest or record.created < self._first_seen


def asking_to_go_on(record: Record) -> Record:
    """How a task that nobody runs is shown to another set-up than its own."""
    params = {
        "message": (
            f"The unfinished task {record.tool} was begun when this server had other "
            "credentials or settings. Go on with it under the present ones? Say no if "
            "they are for another account."
        ),
        "requestedSchema": {"type": "object", "properties": {}},
    }
    question = {"method": "elicitation/create", "params": params}
    return replace(
        record, status="input_required", input_requests={GO_ON: question}, notice=""
    )


def cannot_ask_to_go_on(call: Call) -> ToolError:
    return ToolError(
        f"{NOT_RESUMED} To go on here it needs the user's yes, and this client cannot "
        "ask for one. Wait for it from a client that can, or, if the account is the "
        "same, start the server with MCP_STORE_URL set to its default file."
        + call.advice_on_asking()
    )


def _digest() -> str:
    """Equal for the copies of one set-up, and after a restart or an upgrade."""
    variables = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if _tells_set_ups_apart(name)
    ]
    parts = [_program(), os.getcwd(), *sys.argv[1:], "", *variables]
    return digest(list(map(os.fsencode, parts)))[:16]


def _tells_set_ups_apart(variable: str) -> bool:
    if variable in SETTINGS:
        return variable in _RESTRICTIONS
    if _OF_THE_LAUNCHER.match(variable):
        return False
    return _NAMES_AN_ACCOUNT.search(variable) is not None


def _program() -> str:
    """A launcher such as uvx installs each release of a program in a new place."""
    path = Path(sys.argv[0]).resolve()
    if path.is_relative_to(Path(sys.prefix).resolve()):
        return "/".join(path.parts[-2:])
    return str(path)
