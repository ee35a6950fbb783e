"""Opens a secret address in the user's browser.

Python's `webbrowser` will not do. It falls back on browsers that take over the
terminal, and lets a browser print the address to stderr, which hosts keep as a log.

Other users can read a command line, except on Windows. On Linux a page can refuse them
by their socket. On macOS and under WSL it cannot, so there the address goes to stdin.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

# Text-mode browsers, and what people put in BROWSER so that no window opens.
_NO_WINDOW = frozenset(
    "browsh elinks links links2 lynx w3m www-browser : echo false none true".split()  # noqa: SIM905
)
_WINDOWS_DEFAULT = ["rundll32", "url.dll,FileProtocolHandler", "%s"]
# What a program needs to open a window on a Linux desktop.
_SESSION_VARIABLES = (
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "XDG_CURRENT_DESKTOP",
    "XDG_DATA_DIRS",
)
_LINUX_OPENERS = ["xdg-open", "%s"], ["gio", "open", "%s"], ["x-www-browser", "%s"]
SESSION_SECONDS = 2.0
_POWERSHELL_FOLDER = "/mnt/c/Windows/System32/WindowsPowerShell/v1.0"
# What a URL may hold, less the apostrophe. None of it can end a script's string.
_SAFE_IN_SCRIPT = "%:/?#[]@!$&()*+,;="


class Command(NamedTuple):
    """A program's words, and what it reads. In both, `%s` stands for the address."""

    words: list[str]
    script: str = ""


def is_wsl() -> bool:
    """Whether this is Linux under Windows, whose browser is a program of Windows."""
    return sys.platform == "linux" and "microsoft" in os.uname().release.lower()


def find_browsers() -> list[Command]:
    """The commands that may open a window for the user, the preferred one first."""
    chosen = os.environ.get("BROWSER", "").strip()
    if chosen:
        return _usable([_command(one.strip()) for one in chosen.split(os.pathsep)])
    is_linux = sys.platform not in ("darwin", "win32") and not is_wsl()
    if is_linux and _has_display(os.environ):
        return _usable(_LINUX_OPENERS)
    if os.environ.get("SSH_CONNECTION"):  # The desktop here is somebody else's.
        return []
    if is_linux:
        session = _desktop_session()
        if not _has_display(session):
            return []
        env = ["/usr/bin/env", *(f"{name}={value}" for name, value in session.items())]
        return [Command(env + one.words) for one in _usable(_LINUX_OPENERS)]
    if is_wsl():
        words = ["powershell.exe", "-NoProfile", "-NonInteractive", "-Command", "-"]
        return _scripted(_POWERSHELL_FOLDER, words, "Start-Process '%s'\n")
    if sys.platform == "darwin":
        return _scripted("/usr/bin", ["osascript"], 'open location "%s"\n')
    return _usable([_WINDOWS_DEFAULT])


def open_in_browser(commands: Sequence[Command], url: str) -> bool:
    """Try each in turn. False if all fail. It may block until the browser is closed."""
    for words, script in commands:
        try:
            # In a session of its own it has no terminal, and outlives the server.
            done = subprocess.run(
                [word.replace("%s", url) for word in words],
                input=script.replace("%s", quote(url, _SAFE_IN_SCRIPT)).encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            continue
        if done.returncode == 0:
            return True
    return False


def _scripted(folder: str, words: list[str], script: str) -> list[Command]:
    """The program in its usual folder, which a host's PATH may lack, or on PATH."""
    name, *arguments = words
    program = shutil.which(name, path=folder) or shutil.which(name)
    return [Command([program, *arguments], script)] if program else []


def _command(entry: str) -> list[str]:
    """An entry of BROWSER: a program, whose path may hold spaces, or a command line."""
    if shutil.which(entry):
        return [entry, "%s"]
    try:
        words = shlex.split(entry.removesuffix("&").replace("\\", "\\\\"))
    except ValueError:
        return []
    if words and "%s" not in entry:
        words.append("%s")
    return words


def _usable(commands: Sequence[list[str]]) -> list[Command]:
    return [
        Command(command)
        for command in commands
        if command
        and os.path.basename(command[0]) not in _NO_WINDOW
        and shutil.which(command[0])
    ]


def _has_display(variables: Mapping[str, str]) -> bool:
    return bool(variables.get("DISPLAY") or variables.get("WAYLAND_DISPLAY"))


def _desktop_session() -> dict[str, str]:
    """The variables of this user's desktop, which most hosts withhold from a server.

    A desktop gives them to the user's systemd, for the programs that it starts.
    """
    assert sys.platform != "win32"
    folder = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    bus = os.path.join(folder, "bus")
    if not os.path.exists(bus):
        return {}
    session = {
        "XDG_RUNTIME_DIR": folder,
        "DBUS_SESSION_BUS_ADDRESS": f"unix:path={bus}",
    }
    try:
        listing = subprocess.check_output(
            ["systemctl", "--user", "show-environment"],
            env=os.environ | session,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=SESSION_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    for line in os.fsdecode(listing).splitlines():
        name, _, value = line.partition("=")
        # A value with a space or the like is quoted, as $'a b'.
        if name in _SESSION_VARIABLES and not value.startswith("$'"):
            session[name] = value
    return session
