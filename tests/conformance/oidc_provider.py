"""Runs login_provider.mjs, a real OpenID provider."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.auth.login.provider import CLIENT_ID, CLIENT_SECRET
from tests.support import free_port

HERE = Path(__file__).parent


@contextmanager
def running_provider(*callbacks):
    port = free_port()
    command = ["node", "login_provider.mjs", str(port), CLIENT_ID, CLIENT_SECRET]
    pipe = subprocess.PIPE
    with subprocess.Popen([*command, *callbacks], cwd=HERE, stdout=pipe) as process:
        try:
            assert b"listening\n" in process.stdout
            yield f"http://localhost:{port}"
        finally:
            process.kill()
