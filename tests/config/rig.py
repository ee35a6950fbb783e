"""A config file in front of `backend_server.py`."""

import json
import sys
from pathlib import Path

BACKEND = Path(__file__).with_name("backend_server.py")


def backend_table(name, *lines, args=()):
    """`[servers.NAME]` for the backend, with further lines."""
    return "\n".join(
        [
            f"[servers.{name}]",
            f"command = {json.dumps(sys.executable)}",
            f"args = {json.dumps([str(BACKEND), *args])}",
            *lines,
            "",
        ]
    )


def secret_of(name):
    return f"{name}-0123456789abcdef"


def key_table(name, *lines, secrets=None):
    listed = json.dumps([secret_of(one) for one in secrets or [name]])
    return "\n".join([f"[keys.{name}]", f"secrets = {listed}", *lines, ""])


def bearer(name):
    return {"Authorization": f"Bearer {secret_of(name)}"}
