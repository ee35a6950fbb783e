"""The `arbormcp` command. Each subcommand is a module, imported only when it is chosen."""

import os
import sys
from importlib import import_module
from io import TextIOWrapper

from arbormcp._wire.errors import Error

from .options import UsageError, parse_command_line


def main() -> int:
    options = parse_command_line()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = import_module(f"{__name__}.{options.command}").main(options)
        sys.stdout.flush()
        return status
    except Error as error:
        from .terminal import complain

        if str(error):  # empty when a child process has said it already
            complain(str(error))
        return 2 if isinstance(error, UsageError) else int(options.failure_status)
    except KeyboardInterrupt:
        return 130
    except (
        BrokenPipeError
    ):  # as after `| head`; Python would fail again flushing at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
