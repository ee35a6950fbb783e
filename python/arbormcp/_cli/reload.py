"""`arbormcp run --reload`: the same command in a child process, again whenever a source file changes."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from arbormcp._wire.errors import StartupError

from .importing import is_file, split_reference
from .stdio_link import RUN
from .targets import is_config
from .terminal import note

POLL_SECONDS = 0.3
STOP_SECONDS = 30
MAX_ENTRIES = 100_000

_SKIPPED = ("__pycache__", "node_modules", "site-packages")


def reloading(target: str) -> int:
    source = target if is_config(target) else split_reference(target)[0]
    file = (
        Path(source).expanduser().absolute()
        if is_config(source) or is_file(source)
        else None
    )
    if file is not None and not file.is_file():
        raise StartupError(f"There is no file {source}.")
    root = file.parent if file else Path.cwd()
    command = [*RUN, *(argument for argument in sys.argv[2:] if argument != "--reload")]
    # Cached bytecode is dated to the second, and would hide a quick second edit.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            before = _versions(root, file)
            note(f"Watching {root} for changes")
            # Out of reach of Ctrl-C: with ours, that would be a second signal, which skips cleanup.
            child = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, start_new_session=True
            )
            try:
                while _versions(root, file) == before:
                    time.sleep(POLL_SECONDS)
            finally:
                _stop(child)
    return 0


def _stop(child: subprocess.Popen[bytes]) -> None:
    try:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(STOP_SECONDS)
    finally:
        child.kill()
        child.wait()


def _versions(root: Path, target: Path | None) -> dict[str, tuple[int, int]]:
    """Of the target and all Python files. Other files may be data that the server itself writes."""
    paths, seen = [str(target)] if target else [], 0
    for directory, children, files in os.walk(root):
        if (seen := seen + len(children) + len(files)) > MAX_ENTRIES:
            raise StartupError(
                f"--reload cannot watch {root}, which holds over {MAX_ENTRIES:,} files."
            )
        if directory != str(root) and (
            "pyvenv.cfg" in files or "CACHEDIR.TAG" in files
        ):
            children.clear()
            continue
        children[:] = [
            name
            for name in children
            if not name.startswith(".") and name not in _SKIPPED
        ]
        paths += [
            os.path.join(directory, name) for name in files if name.endswith(".py")
        ]
    versions = {}
    for path in paths:
        with suppress(OSError):  # editors save by replacing
            status = os.stat(path)
            versions[path] = status.st_mtime_ns, status.st_size
    return versions
