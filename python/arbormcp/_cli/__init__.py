"""The `arbormcp` command. Each subcommand is a module, imported only when it is chosen."""

import os
import sys
from importlib import import_module

from .._protocol.errors import Error
from .options import parse_command_line


def main() -> int:
    options = parse_command_line()
    try:
        status: int = import_module(f"{__name__}.{options.command}").main(options)
        sys.stdout.flush()
        return status
    except Error as error:
        from .terminal import complain

        complain(str(error))
        return int(options.failure_status)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would fail again flushing at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
