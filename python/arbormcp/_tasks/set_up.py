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

# What a login, a terminal, a host or a launcher sets. These can differ at the next
# start of one set-up, which must find its tasks again.
_AMBIENT = re.compile(
    r"""
    _.* | .*_(PID|PPID|SOCK|TTY|FDS?|SESSION_ID|WINDOW_ID|VERSION)
    | PATH | PATHEXT | (INFO|MAN)PATH | (OLD)?PWD | INIT_CWD | SHELL | SHLVL | PS[0-9]
    | TMP | TEMP | TMPDIR | HOSTNAME | LANG | LANGUAGE | COLUMNS | LINES | BROWSER
    | DISPLAY | XAUTHORITY | WINDOWID | WINDOWPATH | STY | SESSIONNAME | CLIENTNAME
    | LOGONSERVER | SECURITYSESSIONID | LAUNCHINSTANCEID | COMMAND_MODE | MANAGERPID
    | SESSION_MANAGER | INVOCATION_ID | JOURNAL_STREAM | NOTIFY_SOCKET | LS_?COLORS
    | (TERM|COLOR|ITERM|TMUX|PYTHON|VIRTUAL_ENV|SWAYSOCK|I3SOCK|ZELLIJ|CLAUDECODE).*
    | ( LC | XDG | SSH | DBUS | WAYLAND | DESKTOP | GNOME | GIO | GJS | GPG | KDE | VTE
      | HYPRLAND | SYSTEMD | MEMORY_PRESSURE | XPC | WT | WSL | EFC | FPS_BROWSER
      | KITTY | KONSOLE | ALACRITTY | WEZTERM | GHOSTTY | STARSHIP | ATUIN | DIRENV
      | VSCODE | ELECTRON | CHROME | CURSOR | CLAUDE_CODE | CODEX
      | UV | CONDA | NPM | FNM | NVM | PYTEST | ARBORMCP
      )_.*
    """,
    re.VERBOSE | re.IGNORECASE,
)


def set_up_digest() -> str:
    """Equal for the copies of one set-up, and after a restart or an upgrade."""
    variables = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name not in SETTINGS and not _AMBIENT.fullmatch(name)
    ]
    parts = [_program(), os.getcwd(), *sys.argv[1:], "", *variables]
    return digest(list(map(os.fsencode, parts)))[:16]


def _program() -> str:
    """A launcher such as uvx installs each release of a program in a new place."""
    path = Path(sys.argv[0]).resolve()
    if path.is_relative_to(Path(sys.prefix).resolve()):
        return "/".join(path.parts[-2:])
    return str(path)
