"""Installs the peers into .tools/, and runs each server on a core of its own."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
TOOLS = ROOT / ".tools"
FASTMCP = "fastmcp[tasks]==4.2.10"
CONTEXTFORGE = "mcp-contextforge-gateway==1.1.0"
MCP_PROXY = "mcp-proxy==0.13.0"
NODE = "nodejs=22"  # On Node 20, the TypeScript SDK loses up to two fifths of its rate.
ACCELERATORS = "uvloop", "httptools"
NEWEST = "3.14"  # The Python of `ours-3.14`, which has eager tasks.
API_KEY = "a-key-for-benchmarks-on-loopback"
CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
VARIANTS = {
    "": {},
    "trio": {"MCP_BACKEND": "trio"},
    "hypercorn": {"MCP_HTTP_SERVER": "hypercorn"},
    NEWEST: {"PYTHONPATH": ROOT / "python"},
}


class Unavailable(Exception):
    """A peer's toolchain is missing."""


def build(name, *command):
    if not shutil.which(command[0]):
        raise Unavailable(f"{command[0]} is not installed")
    shutil.copytree(ROOT / "benches/peers" / name, TOOLS / name, dirs_exist_ok=True)
    subprocess.run(command, cwd=TOOLS / name, check=True)
    return TOOLS / name


def from_conda_forge(prefix, *packages):
    if not shutil.which("micromamba"):
        raise Unavailable("micromamba is not installed")
    create = ["micromamba", "create", "-y", "-q", "-c", "conda-forge"]
    subprocess.run([*create, "-p", prefix, *packages], check=True)


@cache
def python_with(name, *needs, version=None):
    """An environment of its own, of this Python or else of conda-forge's `version`."""
    prefix = TOOLS / name
    python = prefix / "bin/python"
    if not python.exists() and version is None:
        subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    elif not python.exists():
        from_conda_forge(prefix, f"python={version}", "pip")
    subprocess.run([python, "-m", "pip", "install", "-q", *needs], check=True)
    return python


def newest_python():
    """With the `fast` extra. The compiled module suits every Python as it is."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = project["dependencies"] + project["optional-dependencies"]["fast"]
    return python_with(f"bench-python-{NEWEST}", *needs, version=NEWEST)


def command_line(peer):
    family, _, variant = peer.partition("-")
    if variant == NEWEST:
        return [newest_python(), *command(family)[1:]]
    return command(family)


@cache
def command(family):
    match family:
        case "official":
            return [sys.executable, "-m", "benches.peers.sdk", family]
        case "fastmcp":
            python = python_with(family, FASTMCP, *ACCELERATORS)
            return [python, "-m", "benches.peers.sdk", family]
        case "openapi_fastmcp":
            return [command("fastmcp")[0], "-m", "benches.peers.openapi", "fastmcp"]
        case "gateway_ours":
            return [sys.executable, "-m", "benches.peers.gateway", "ours"]
        case "gateway_fastmcp" | "gateway_fastmcp_shared":
            manner = family.removeprefix("gateway_")
            return [command("fastmcp")[0], "-m", "benches.peers.gateway", manner]
        case "mcp_proxy":
            python = python_with(family, MCP_PROXY, *ACCELERATORS)
            return [python, "-m", "benches.peers.gateway", family]
        case "contextforge":  # It needs Python 3.12 or 3.13.
            python = python_with(family, CONTEXTFORGE, *ACCELERATORS, version="3.13")
            return [python, "-m", "benches.peers.contextforge"]
        case "durable_ours":
            return [sys.executable, "-m", "benches.peers.durable", "ours"]
        case "durable_fastmcp":
            return [command("fastmcp")[0], "-m", "benches.peers.durable", "fastmcp"]
        case "typescript":
            node = TOOLS / "node/bin/node"
            if not node.exists():
                from_conda_forge(TOOLS / "node", NODE)
            built = build(family, "npm", "install", "--no-package-lock", "--silent")
            return [node, built / "server.mjs"]
        case "rmcp":
            built = build(
                family, "cargo", "build", "--release", "-q", "--target-dir", "target"
            )
            return [built / "target/release/rmcp-peer"]
        case "go":
            return [build(family, "go", "build", "-mod=mod") / "go-peer"]
    return [sys.executable, "-m", f"benches.peers.{family}"]


@contextmanager
def launch(peer, core=-1, **settings):
    """`peer` is a family with an optional variant, such as `ours-trio`."""
    _, _, variant = peer.partition("-")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not re.match("MCP_|PORT$", name)
    }
    env = (
        inherited
        | {"BENCH_TOOLS": 0, "FASTMCP_CHECK_FOR_UPDATES": "off"}
        | VARIANTS[variant]
        | settings
    )
    arguments, pipe = command_line(peer), subprocess.PIPE
    with tempfile.TemporaryFile() as log:
        os.sched_setaffinity(0, [CORES[core]])  # the child inherits it
        env = {name: str(value) for name, value in env.items()}
        process = subprocess.Popen(
            arguments,
            0,
            stdin=pipe,
            stdout=pipe,
            stderr=log,
            cwd=ROOT,
            env=env,
            process_group=0,
        )
        os.sched_setaffinity(0, CORES[:1])
        with process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):  # ContextForge's workers outlive it.
                    os.killpg(process.pid, signal.SIGKILL)
                log.seek(max(0, log.tell() - 2000))
                # pytest shows it after a failure.
                print(peer, log.read().decode(errors="replace"))


@contextmanager
def listen(peer, **settings):
    """Yields the process and its port, once that accepts connections."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings |= {
        "MCP_TRANSPORT": "http",
        "MCP_HTTP_HOST": "127.0.0.1",
        "MCP_API_KEY": API_KEY,
        "PORT": port,
    }
    with launch(peer, **settings) as process:
        while True:
            assert process.poll() is None, f"{peer} did not start"
            with socket.socket() as attempt:
                if attempt.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield process, port


def megabytes(process, field="VmRSS"):
    """Resident memory now, or with `VmHWM` at its peak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6
