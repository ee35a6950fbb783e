"""The `test_node_*` files run only with ARBORMCP_NODE_TESTS=1. They need Node 22 and:

npm install --no-package-lock --prefix tests/conformance
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent

collect_ignore_glob = (
    [] if os.environ.get("ARBORMCP_NODE_TESTS") == "1" else ["test_node_*.py"]
)


@pytest.fixture(scope="session")
def node():
    """Runs Node in this folder, and gives its output."""
    program = shutil.which("node")
    assert program, "These tests need Node 22 on PATH."

    def run(*args, env=None):
        done = subprocess.run(
            [program, *map(str, args)],
            cwd=HERE,
            env={**os.environ, **(env or {})},
            capture_output=True,
            encoding="utf-8",
            timeout=240,
        )
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
        return done.stdout

    assert int(run("-p", "parseInt(process.versions.node)")) >= 22, (
        "These tests need Node 22 or later."
    )
    assert (HERE / "node_modules").is_dir(), (
        "Run: npm install --no-package-lock --prefix tests/conformance"
    )
    return run
