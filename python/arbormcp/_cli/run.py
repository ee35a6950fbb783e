"""`arbormcp run`: serve a target."""

from argparse import Namespace

from arbormcp._support.settings import setting
from arbormcp._transport.stdio import pipes
from arbormcp._wire.errors import StartupError

from . import flags
from .targets import load


def main(options: Namespace) -> int:
    """Serve the target until it is stopped."""
    flags.export(options)
    chosen = setting("MCP_TRANSPORT")
    if "http" not in chosen and flags.given(options).keys() & {"PORT", "MCP_HTTP_HOST"}:
        raise StartupError("--host and --port need --transport http.")
    if "stdio" in chosen:
        if options.reload:
            raise StartupError(
                "--reload needs --transport http: "
                "a restart would cut off a stdio client."
            )
        pipes.claim()  # before the target can print
    elif options.reload:
        from .reload import reloading

        return reloading(options.target)
    if options.compat:
        from . import ported

        ported.run(options)
        return 0
    server = load(options.target, options)
    flags.impose(options, server)
    server.run(announce=options.announce)
    return 0
