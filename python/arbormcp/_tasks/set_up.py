"""Tells one set-up of a server from another of the same name.

Two that differ in their program, folder, arguments or variables may act for different
accounts. So neither may run the other's durable tasks, or be given its `once` results.
"""

import os
import re
import sys
from pathlib import Path

from arbormcp._support.settings import SETTINGS
from arbormcp._support.signing import digest

# Our own settings are for tuning, but for those that decide which calls may run.
_TUNING = SETTINGS.keys() - {"MCP_TOOLS", "MCP_READ_ONLY", "MCP_CONFIRM"}

# What a login, a terminal, a host or a launcher sets. These can differ at the next
# start of one set-up, which must find its tasks again.
_AMBIENT = re.compile(
    r"""
    _.* | .*_(PID|PPID|TTY) | PATH | PATHEXT | (INFO|MAN)PATH | (OLD)?PWD | INIT_CWD
    | SHELL | SHLVL | PS[0-9] | TMP | TEMP | TMPDIR | HOSTNAME | LANG | LANGUAGE
    | COLUMNS | LINES | BROWSER | DISPLAY | XAUTHORITY | WINDOWID | WINDOWPATH | STY
    | SESSIONNAME | CLIENTNAME | LOGONSERVER | SECURITYSESSIONID | LAUNCHINSTANCEID
    | COMMAND_MODE | MANAGERPID | SESSION_MANAGER | INVOCATION_ID | JOURNAL_STREAM
    | NOTIFY_SOCKET | LISTEN_FDS | LS_?COLORS | COLORTERM | COLORFGBG | TERM | TERMINFO
    | SSH_(CLIENT|CONNECTION|AUTH_SOCK) | CHROME_(DESKTOP|CRASHPAD_PIPE_NAME)
    | SWAYSOCK | I3SOCK | CLAUDECODE | (TMUX|ZELLIJ|PYTHON|VIRTUAL_ENV).*
    | ( LC | XDG | DBUS | WAYLAND | DESKTOP | GNOME | GIO | GJS | KDE | VTE | HYPRLAND
      | SYSTEMD | MEMORY_PRESSURE | XPC | WT | WSL | EFC | FPS_BROWSER
      | TERM | ITERM | KITTY | KONSOLE | ALACRITTY | WEZTERM | GHOSTTY
      | STARSHIP | ATUIN | DIRENV | VSCODE | ELECTRON | CURSOR | CLAUDE_CODE | CODEX
      | UV | CONDA | NPM_(CONFIG|PACKAGE|LIFECYCLE) | FNM | NVM | PYTEST | ARBORMCP
      )_.*
    """,
    re.VERBOSE | re.IGNORECASE,
)


def set_up_digest() -> str:
    """Equal for the copies of one set-up, and after a restart or an upgrade."""
    variables = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name not in _TUNING and not _AMBIENT.fullmatch(name)
    ]
    parts = [_program(), os.getcwd(), *sys.argv[1:], "", *variables]
    return digest(list(map(os.fsencode, parts)))[:16]


def _program() -> str:
    """A launcher such as uvx installs each release of a program in a new place."""
    path = Path(sys.argv[0]).resolve()
    if path.is_relative_to(Path(sys.prefix).resolve()):
        return "/".join(path.parts[-2:])
    return str(path)
