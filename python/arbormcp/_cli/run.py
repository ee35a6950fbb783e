"""`arbormcp run`."""

from argparse import Namespace

from .._protocol.errors import StartupError
from .._settings import setting, transports
from .._transport import pipes
from . import flags
from .targets import load


def main(options: Namespace) -> int:
    flags.export(options)
    if "stdio" in setting("MCP_TRANSPORT", transports, frozenset(["stdio"])):
        if options.reload:
            raise StartupError("--reload needs --transport http: a restart would cut off a stdio client.")
        pipes.claim()  # before the target can print
    elif options.reload:
        from .reload import reloading

        return reloading(options.target)
    server = load(options.target)
    flags.impose(options, server)
    server.run(announce=options.announce)
    return 0
