"""Runs the real command."""

import os
import subprocess
import sys
from textwrap import dedent

from tests.support import PATIENCE, ROOT

EXAMPLES = ROOT / "examples"
SAMPLE_SERVER = ROOT / "tests" / "cli" / "sample_server.py"
RUN = ("-m", "arbormcp", "run")


def arbormcp(*args, env=None, input="", cwd=None, timeout=PATIENCE):
    return subprocess.run(
        [sys.executable, "-P", "-m", "arbormcp", *map(str, args)],
        input=input,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        cwd=cwd,
        env={
            **os.environ,
            "PYTHONUTF8": "1",
            **{name: str(value) for name, value in (env or {}).items()},
        },
    )


def output(*args, **options):
    done = arbormcp(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def complaint(*args, status=1, **options):
    """The one line that a mistake gets."""
    done = arbormcp(*args, **options)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    [line] = done.stderr.splitlines()
    assert line.startswith("arbormcp: ")
    return line


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(text), encoding="utf-8")
    return path
