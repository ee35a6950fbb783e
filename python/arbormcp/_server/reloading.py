"""Applies the config files of a running server again, whole or not at all."""

import math
import os
import pickle
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import anyio
from msgspec.structs import force_setattr, replace

from arbormcp._config.description import Config
from arbormcp._core.engine.engine import Engine
from arbormcp._log.logger import get_logger
from arbormcp._loops.tasks import background
from arbormcp._support.retry import Backoff
from arbormcp._support.tracebacks import log_incident
from arbormcp._transport.http_servers.workers import Files, Parent, find_parent
from arbormcp._wire.errors import Error, StartupError

from .mounted_file import (
    Change,
    Mountable,
    MountedFile,
    describe,
    lacks_document,
    with_documents,
)
from .mounting import close_connections_of, replace_mounts

if TYPE_CHECKING:
    from arbormcp._auth.keys import APIKey
    from arbormcp._transport.asgi.app import App

# Between attempts to fetch the document of an API that was down.
DOCUMENT_RETRIES = Backoff(max_delay=30.0)
# What a server is built with. Plugins are not here, since one may restrict callers.
_KEPT_UNTIL_RESTART = ("name", "version", "instructions", "tool_search", "lists")

log = get_logger("arbormcp.config")


def description_at_start(path: Path) -> Config:
    """In a worker, the one that its parent holds. Raises `StartupError`."""
    parent = find_parent()
    if parent is not None and parent.files:
        handed: dict[Path, Config] = pickle.loads(parent.files)
        if config := handed.get(Path(os.path.abspath(path))):
            return config
    config = describe(path)
    for warning in (*config.unfilled, *config.warnings):
        warnings.warn(f"{path}: {warning}", stacklevel=4)
    return config


def mount_all(server: Mountable, given: str | os.PathLike[str]) -> None:
    """As `Server.mount_all`."""
    path = Path(given).expanduser()
    config = description_at_start(path)
    for key in ("plugins", "lists"):
        if getattr(config, key):
            raise StartupError(
                f"{path}: {key}: mount_all takes only servers and keys. "
                "Add these in Python, or serve the file with `arbormcp run`."
            )
    mount_file(server, path, config)


def mount_file(server: Mountable, path: Path, config: Config) -> "MountedFiles":
    """Give a server the file's servers and keys. Raises `StartupError`."""
    files = cast(MountedFiles, server._launcher.files or MountedFiles())
    files.each.append(MountedFile(server, path, config))
    server._launcher.files = files
    return files


class MountedFiles:
    """Those of one server, as its launcher's `ConfigFiles`."""

    def __init__(self) -> None:
        self.each: list[MountedFile] = []
        self.are_whole_server = False

    def api_keys(self) -> "list[APIKey]":
        return [key for file in self.each for key in file.now.keys.values()]

    def descriptions(self) -> bytes:
        return pickle.dumps({file.path: file.now.config for file in self.each})

    def reloader(
        self, engine: Engine, app: "App | None", parent: Parent | None
    ) -> "Reloader":
        return Reloader(self, engine, app, parent)


class Reloader:
    """Serves one run. Reloads take turns, and those that wait count as one."""

    def __init__(
        self,
        files: MountedFiles,
        engine: Engine,
        app: "App | None",
        parent: Parent | None,
    ) -> None:
        self._descriptions = files.descriptions
        self._files = files.each
        self._engine = engine
        self._authenticator = None if app is None else app._authenticator
        self._parent = parent
        self._requested = anyio.Event()
        self._handed: Files = None

    def request(self, handed: Files) -> None:
        self._handed = handed
        self._requested.set()

    async def keep_until(self, stopping: Callable[[], Awaitable[None]]) -> None:
        async with background() as group:
            group.start_soon(self._keep)
            await stopping()

    async def _keep(self) -> None:
        """Carries out each request. Between them, it tries the APIs that were down."""
        failures = 0
        while True:
            delay = math.inf
            if any(_lacks_document(file.now.config) for file in self._files):
                delay = DOCUMENT_RETRIES.delay(failures)
            with anyio.move_on_after(delay):
                await self._requested.wait()
            if not self._requested.is_set():
                failures += 1
                await self._apply(_with_late_documents, is_requested=False)
                continue
            # Before the files are read, so that no later edit can be missed.
            self._requested, failures = anyio.Event(), 0
            has_succeeded = await self._apply(self._reader(), is_requested=True)
            if self._parent is not None:
                answer = self._descriptions() if has_succeeded else None
                await anyio.to_thread.run_sync(self._parent.answer, answer)
            elif has_succeeded:
                log.info("Reloaded %s", ", ".join(str(f.path) for f in self._files))

    def _reader(self) -> Callable[[MountedFile], Config]:
        if self._handed is None:
            return _read_again
        handed: dict[Path, Config] = pickle.loads(self._handed)
        return lambda file: handed[file.path]

    async def _apply(
        self, read: Callable[[MountedFile], Config], *, is_requested: bool
    ) -> bool:
        seconds = self._engine.limits.startup_timeout
        try:
            with anyio.move_on_after(seconds):
                changes = await anyio.to_thread.run_sync(
                    lambda: {file: file.prepare(read(file)) for file in self._files},
                    abandon_on_cancel=True,
                )
                await self._carry_out(changes, is_requested)
                return True
            reason = f"It took longer than {seconds:g} s (MCP_STARTUP_TIMEOUT)."
        except Error as error:
            reason = str(error)
        except Exception as error:  # No file is worth the calls that are open.
            reason = f"It met an internal error (incident {log_incident(log, error)})."
        log.error("Not reloaded, so nothing has changed. %s", reason)
        self._engine.services.observer.record("reload", "error", detail=reason)
        return False

    async def _carry_out(
        self, changes: dict[MountedFile, Change], is_requested: bool
    ) -> None:
        for file, change in changes.items():
            self._check_sign_ins(file, change)
        old_keys = {key for file in changes for key in file.now.keys.values()}
        keys = [key for change in changes.values() for key in change.keys.values()]
        # A name that keeps none of its secrets may have gone to another person.
        leaving = {key._principal.id for key in old_keys}
        held = {(key._principal.id, key._key) for key in old_keys}
        leaving -= {
            key._principal.id for key in keys if (key._principal.id, key._key) in held
        }
        use_keys = None
        if self._authenticator is not None:
            use_keys = self._authenticator.prepare_file_keys(keys)
        old = [one.mount for file in changes for one in file.now.mounted.values()]
        new = [one.mount for each in changes.values() for one in each.mounted.values()]
        going = [mount for mount in old if mount not in new]
        coming = [mount for mount in new if mount not in old]
        if going or coming:
            await replace_mounts(self._files[0].server, going, coming)
        # Nothing is awaited from here on, so no request meets half of the change.
        if use_keys is not None:
            use_keys()
        for file, change in changes.items():
            if detail := "; ".join(_differences(file.now, change)):
                log.info("%s has changed: %s", file.path.name, detail)
            elif is_requested:
                log.info(
                    "%s has not changed, so no server is restarted. To deploy one, "
                    "change its entry, as by a version in its env",
                    file.path.name,
                )
            if detail or is_requested:
                observer = self._engine.services.observer
                observer.record(
                    "reload", "ok", name=file.path.name, detail=detail or None
                )
            file.commit(change)
        removed = {id(key._principal): key._principal for key in old_keys - set(keys)}
        for principal in removed.values():
            # For a request that was let in, and has yet to open its stream.
            force_setattr(principal, "expires", time.time())
        self._engine.subscriptions.end_for(lambda principal: id(principal) in removed)
        if leaving and not self._engine.draining:
            close_connections_of(self._files[0].server, leaving)

    def _check_sign_ins(self, file: MountedFile, change: Change) -> None:
        """As at the start, or no worker could later start from this description."""
        has_login = self._authenticator is not None and self._authenticator.has_login
        for entry in change.config.servers.values():
            sign_in = getattr(entry.target, "sign_in", None)
            if (
                sign_in
                and sign_in.of_caller
                and not (has_login and self._engine.store.shared)
            ):
                raise StartupError(
                    f"{file.path}: {entry.key}: For each caller to sign in there, the "
                    "server needs Login and a store. Set the MCP_LOGIN_* variables and "
                    "MCP_STORE_URL, and restart it."
                )


def _read_again(file: MountedFile) -> Config:
    old, new = file.now.config, describe(file.path)
    if new.plugins != old.plugins:
        raise StartupError(
            f"{file.path}: The plugins change only at a restart. Restart the server, "
            "or undo that edit."
        )
    kept = {name: getattr(old, name) for name in _KEPT_UNTIL_RESTART}
    for name, value in kept.items():
        if getattr(new, name) != value:
            log.warning("%s: %s: It changes only at a restart", file.path, name)
    for warning in (*new.unfilled, *new.warnings):
        log.warning("%s: %s", file.path, warning)
    return replace(new, **kept)


def _lacks_document(config: Config) -> bool:
    return any(map(lacks_document, config.servers.values()))


def _with_late_documents(file: MountedFile) -> Config:
    """The file itself is not read, since an edit takes effect only at a signal."""
    config = file.now.config
    return replace(config, servers=with_documents(file.path, config).servers)


def _differences(old: Change, new: Change) -> Iterator[str]:
    """By name alone, for the log."""
    for noun, before, after in (
        ("servers", old.mounted, new.mounted),
        ("keys", old.config.keys, new.config.keys),
    ):
        for verb, names in (
            ("added", [name for name in after if name not in before]),
            ("changed", [n for n in after if n in before and before[n] != after[n]]),
            ("removed", [name for name in before if name not in after]),
        ):
            if names:
                yield f"{noun} {verb} ({', '.join(names)})"
