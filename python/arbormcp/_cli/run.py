"""`arbormcp run`: serve a target, or with `--reload`, restart it after each edit."""

import os
import signal
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from arbormcp._server.inspection import defer_to_environment
from arbormcp._support.importing import fallback_roots, import_roots
from arbormcp._support.settings import setting
from arbormcp._transport.stdio import pipes
from arbormcp._wire.errors import StartupError

from .options import export_flags, given_flags
from .targets import RUN, file_of, load
from .terminal import note

STOP_SECONDS = 30
IDLE_MILLISECONDS = 200
_SKIPPED = ("__pycache__", "node_modules", "site-packages")
_SIGNS_OF_GENERATED = ("pyvenv.cfg", "CACHEDIR.TAG")


def main(options: Namespace) -> int:
    """Serve the target until it is stopped."""
    export_flags(options)
    chosen = setting("MCP_TRANSPORT")
    if "http" not in chosen and given_flags(options).keys() & {"PORT", "MCP_HTTP_HOST"}:
        raise StartupError("--host and --port need --transport http.")
    if "stdio" in chosen:
        if options.reload:
            raise StartupError(
                "--reload needs --transport http: "
                "a restart would cut off a stdio client."
            )
        pipes.claim()  # before the target can print
    elif options.reload:
        return _reloading(options.target)
    if options.compat:
        from . import ported

        ported.run(options)
        return 0
    server = load(options.target, options)
    defer_to_environment(server, given_flags(options))
    server.run(announce=options.announce)
    return 0


def _reloading(target: str) -> int:
    """Run this same command without `--reload`, until a signal stops it."""
    file = file_of(target)
    directory = Path.cwd()
    if file is not None:
        if not file.is_file():
            raise StartupError(f"There is no file {file}.")
        file = file.resolve()
        directory = file.parent
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)

    edits = _edits(directory, file)
    with suppress(KeyboardInterrupt):
        next(edits)  # the watch is in place before the child reads any file
        while True:
            child = _start()
            try:
                while not next(edits):
                    pass
            finally:
                _stop(child)
    return 0


def _edits(directory: Path, target: Path | None) -> Iterator[bool]:
    """Whether a source has changed: at each change, and now and then without one."""
    import watchfiles

    folders = [directory, *import_roots(directory), *fallback_roots(directory)]
    root = min(folders, key=lambda folder: len(folder.parts))

    def matters(change: watchfiles.Change, name: str) -> bool:
        path = Path(name)
        return path == target or any(_is_source(path, folder) for folder in folders)

    note(f"Watching {root} for changes")
    try:
        for changes in watchfiles.watch(
            root,
            watch_filter=matters,
            rust_timeout=IDLE_MILLISECONDS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            yield bool(changes)
    except (OSError, RuntimeError) as error:
        raise StartupError(
            f"--reload cannot watch {root}: {error}. "
            "Try again with WATCHFILES_FORCE_POLLING=true."
        ) from None


def _is_source(path: Path, root: Path) -> bool:
    """Only Python files count. Others may be data that the server itself writes."""
    if path.suffix != ".py" or not path.is_relative_to(root):
        return False
    folder = root
    for name in path.relative_to(root).parts:
        folder /= name
        if name.startswith(".") or name in _SKIPPED:
            return False
        if any(os.path.exists(folder / sign) for sign in _SIGNS_OF_GENERATED):
            return False
    return True


def _start() -> subprocess.Popen[bytes]:
    ours = sys.argv[2:]
    theirs: list[str] = []
    if "--" in ours:
        cut = ours.index("--")
        ours, theirs = ours[:cut], ours[cut:]
    return subprocess.Popen(
        [*RUN, *(word for word in ours if word != "--reload"), *theirs],
        # Cached bytecode is dated to the second, and would hide a quick second edit.
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        stdin=subprocess.DEVNULL,
        # Ctrl-C and our signal together would count as two, which skips cleanup.
        start_new_session=True,
    )


def _stop(child: subprocess.Popen[bytes]) -> None:
    try:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(STOP_SECONDS)
    finally:
        child.kill()
        child.wait()
