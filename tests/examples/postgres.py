"""A throwaway PostgreSQL cluster on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import free_port, wait_until


def binaries():
    """Debian keeps the server's programs off the PATH."""
    found = shutil.which("initdb")
    found = found or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if found is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("PostgreSQL is not installed")
    return Path(found).resolve().parent


@contextmanager
def cluster():
    """Gives the address of an empty database, without the URL's scheme."""
    programs, port = binaries(), free_port()
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.name == "posix" and os.geteuid() == 0:  # PostgreSQL refuses root.
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        initdb = [programs / "initdb", "-U", "desk", "-A", "trust", "-E", "UTF8"]
        subprocess.run([*initdb, "-N", "--no-locale", "data"], check=True, **options)
        address = ["-h", "127.0.0.1", "-p", str(port)]
        serve = [programs / "postgres", "-D", "data", "-F", "-k", "", *address]
        ready = [programs / "pg_isready", "-q", "-U", "desk", *address]
        with subprocess.Popen(serve, **options) as process:
            try:
                wait_until(lambda: not subprocess.run(ready).returncode, "PostgreSQL")
                yield f"desk@127.0.0.1:{port}/postgres"
            finally:
                process.send_signal(signal.SIGINT)
