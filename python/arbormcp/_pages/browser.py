"""Opens a secret address in the user's browser.

Python's `webbrowser` will not do. It falls back on browsers that take over the
terminal, and lets a browser print the address to stderr, which hosts keep as a log.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

# Text-mode browsers, and what people put in BROWSER so that no window opens.
_NO_WINDOW = frozenset(
    "browsh elinks links links2 lynx w3m www-browser : echo false none true".split()  # noqa: SIM905
)
_WINDOWS_DEFAULT = ["rundll32", "url.dll,FileProtocolHandler", "%s"]

Command = list[str]  # `%s` stands for the address.


def find_browsers() -> list[Command]:
    """The commands that may open a window for the user, the preferred one first."""
    chosen = os.environ.get("BROWSER", "").strip()
    if chosen:
        commands = [_command(one.strip()) for one in chosen.split(os.pathsep)]
    else:
        commands = [_desktop_default()]
    return [
        command
        for command in commands
        if command
        and os.path.basename(command[0]) not in _NO_WINDOW
        and shutil.which(command[0])
    ]


def open_in_browser(commands: Sequence[Command], url: str) -> bool:
    """Try each in turn. False if all fail. It may block until the browser is closed."""
    for command in commands:
        try:
            # In a session of its own it has no terminal, and outlives the server.
            status = subprocess.call(
                [word.replace("%s", url) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            continue
        if status == 0:
            return True
    return False


def _command(entry: str) -> Command:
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


def _desktop_default() -> Command:
    if sys.platform not in ("darwin", "win32"):
        has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        return ["xdg-open", "%s"] if has_display else []
    if os.environ.get("SSH_CONNECTION"):  # The desktop here is somebody else's.
        return []
    return ["/usr/bin/open", "%s"] if sys.platform == "darwin" else _WINDOWS_DEFAULT
