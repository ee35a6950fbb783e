"""The `arbormcp` command. It parses, prints, and imports only the chosen subcommand."""

import errno
import os
import sys
from importlib import import_module
from io import TextIOWrapper

from arbormcp._wire.errors import Error

from .options import UsageError, parse_command_line
from .terminal import complain

# By command: its module, and the function there that gives its exit status.
_HANDLERS = {
    "run": ("run", "main"),
    "call": ("client_commands", "call_tool"),
    "read": ("client_commands", "read_resource"),
    "prompt": ("client_commands", "get_prompt"),
    "list": ("client_commands", "list_server"),
    "login": ("sign_in", "log_in"),
    "logout": ("sign_in", "log_out"),
    "status": ("status", "main"),
    "check": ("check", "main"),
    "config": ("config", "main"),
    "new": ("new", "main"),
}


def main() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    options = parse_command_line()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        module, function = _HANDLERS[options.command]
        status: int = getattr(import_module(f"{__name__}.{module}"), function)(options)
        sys.stdout.flush()
        return status
    except Error as error:
        if str(error):  # empty when a child process has said it already
            complain(str(error))
        if isinstance(error, UsageError):
            return 2
        return int(options.failure_status)
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if not _is_closed_pipe(error):
            raise
        # As after `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _is_closed_pipe(error: OSError) -> bool:
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None  # From a `write`.
    return isinstance(error, BrokenPipeError)
