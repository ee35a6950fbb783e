"""`arbormcp config`."""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from .importing import is_file, split_reference
from .options import UsageError
from .stdio_link import RUN
from .targets import is_config, load
from .terminal import print_json


def main(options: Namespace) -> int:
    env = {}
    for pair in options.env:
        name, equals, value = pair.partition("=")
        if not (equals and name.strip()):
            raise UsageError("Write --env as NAME=VALUE.")
        env[name.strip()] = value
    os.environ.update(env)

    # Hosts start servers in a directory of their own choosing, and without the user's PATH.
    here = Path.cwd()
    source, name = (
        (options.target, "")
        if is_config(options.target)
        else split_reference(options.target)
    )
    if is_config(source) or is_file(source):
        source = os.path.abspath(os.path.expanduser(source))
    elif (top := here / source.partition(".")[0]).is_dir() or top.with_suffix(
        ".py"
    ).is_file():
        env.setdefault("PYTHONPATH", str(here))
    with redirect_stdout(sys.stderr):
        server = load(options.target)

    command, *args = RUN
    entry: dict[str, object] = {"type": "stdio"} if options.vscode else {}
    entry |= {
        "command": command,
        "args": [*args, f"{source}:{name}" if name else source],
    }
    entry |= {"env": env} if env else {}
    print_json(
        {
            "servers" if options.vscode else "mcpServers": {
                options.name or server.name: entry
            }
        }
    )
    return 0
