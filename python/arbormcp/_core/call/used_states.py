"""The record of which request states have been used, so that none is used twice.

It is kept as widely as the deployment allows: in the store, in a folder that the
workers of one machine share, or in one process. Each record has a name, which a
request state carries, so that a process can tell whether its record covers that state.

Replicas that share only the state key have a record each. A yes is then taken only by
the process that asked. The answers to a form are taken once by each, since any process
with the key may finish a round, and a replica cannot be told from a restart.
"""

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from arbormcp._store.store import MARKER, LocalStore, MissingStore, Store
from arbormcp._support.signing import digest, random_id
from arbormcp._threads.pool import Threads
from arbormcp._wire.errors import UNAVAILABLE, Refusal

if TYPE_CHECKING:
    from pathlib import Path

SWEEP_SECONDS = 60


class UsedRecord(Protocol):
    async def name(self) -> str:
        """The same for all who share this record, and for nobody else."""

    async def use(self, id: str, expires: float) -> bool:
        """False if it has been used. Of all who try at once, one gets True."""


class UsedStates:
    """With no arguments, the record of one process.

    A `Server` keeps that from run to run: some hosts start a run for every request.
    """

    def __init__(self, shared: Store | None = None) -> None:
        self._store = shared or LocalStore()
        self._name = "store" if shared else random_id(8)
        self._pid = None if shared else os.getpid()

    async def name(self) -> str:
        if self._pid not in (None, os.getpid()):  # A host has forked its workers.
            self._name, self._pid = random_id(8), os.getpid()
        return self._name

    async def use(self, id: str, expires: float) -> bool:
        ttl = expires - time.time() + 1
        return await self._store.add(f"confirmed:{id}", MARKER, ttl)


class UsedInFolder:
    """An empty file for each used state, in a folder that is made when first needed."""

    def __init__(self, state_key: str, threads: Threads) -> None:
        self._state_key = state_key
        self._threads = threads
        self._swept_at = 0.0

    async def name(self) -> str:
        name: str = await self._threads.call(self._name)
        return name

    async def use(self, id: str, expires: float) -> bool:
        is_first: bool = await self._threads.call(self._use, id, expires)
        return is_first

    def _name(self) -> str:
        """It is kept in the folder, so that one which was wiped gets another."""
        try:
            link = self._folder() / "name"
            with suppress(FileExistsError):
                link.symlink_to(random_id(8))  # Atomic, unlike writing a file.
            return os.readlink(link)
        except OSError as error:
            raise _unusable(error) from None

    def _use(self, id: str, expires: float) -> bool:
        try:
            folder = self._folder()
            self._sweep(folder)
            (folder / f"{int(expires)}-{id}").touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError as error:
            raise _unusable(error) from None
        return True

    def _folder(self) -> "Path":
        folder = _folder_of_workers(self._state_key, os.getppid())
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.geteuid():
            raise PermissionError(0, "It belongs to another user")
        return folder

    def _sweep(self, folder: "Path") -> None:
        now = time.time()
        if now < self._swept_at + SWEEP_SECONDS:
            return
        self._swept_at = now
        for file in folder.glob("*-*"):
            # With a margin, since a request may have opened its state just in time.
            if int(file.name.partition("-")[0]) + SWEEP_SECONDS < now:
                file.unlink(missing_ok=True)


def remove_folder_of_workers(state_key: str) -> None:
    """In their parent, once they have ended."""
    from shutil import rmtree

    with suppress(OSError):  # There is no temporary folder at all.
        rmtree(_folder_of_workers(state_key, os.getpid()), ignore_errors=True)


def _folder_of_workers(state_key: str, parent_pid: int) -> "Path":
    from pathlib import Path
    from tempfile import gettempdir

    return Path(gettempdir(), f"arbormcp-{digest([state_key, parent_pid])}")


def widest_record(
    store: Store, of_process: UsedStates, state_key: str, threads: Threads
) -> UsedRecord:
    if store.shared:
        return UsedStates(store)
    if isinstance(store, MissingStore):
        return UsedInFolder(state_key, threads)
    return of_process


def _unusable(error: OSError) -> Refusal:
    return Refusal(
        UNAVAILABLE,
        "Workers note a user's answers in the temporary folder, which cannot be used: "
        f"{error.strerror}. Set TMPDIR or MCP_STORE_URL.",
    )
