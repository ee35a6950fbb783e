"""Tells one set-up of a server from another of the same name.

Two that differ in their program, folder, arguments or credentials may act for different
accounts. So neither may run the other's durable tasks, or be given its `once` results.
"""

import os
import re
import sys
from pathlib import Path

from arbormcp._support.settings import SETTINGS
from arbormcp._support.signing import digest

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


def set_up_digest() -> str:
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
