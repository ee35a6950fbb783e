"""Keeps grants between runs, in a file that only the user can read."""

import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from hashlib import sha256
from pathlib import Path

import anyio
import msgspec
from msgspec import Raw, Struct

from arbormcp._client.errors import ConnectionFailed, SignInFailed
from arbormcp._log.file_lock import file_lock
from arbormcp._support.documents import decode_text, state_folder

from .grants import Grant

FORMAT = 1
LOCK_POLL = 0.05


class _Version(Struct):
    format: int


class _Contents(Struct):
    """Other servers' entries stay raw, so writing one loses nothing of the rest."""

    format: int
    grants: dict[str, Raw]


def default_path() -> Path:
    return state_folder() / "tokens.json"


class TokenFile:
    """Raises `SignInFailed` for a file that it cannot use, and never replaces one."""

    def __init__(self, path: Path) -> None:
        self._path = path

    async def load(self, server: str) -> Grant | None:
        with self._explained():
            entry = (await anyio.to_thread.run_sync(self._read)).grants.get(server)
            if entry is None:
                return None
            return msgspec.json.decode(entry, type=Grant)

    async def save(self, server: str, grant: Grant) -> None:
        await anyio.to_thread.run_sync(self._write, server, grant, True)

    async def replace(self, server: str, grant: Grant | None) -> None:
        """Change or remove an entry. One that the user has deleted stays deleted."""
        await anyio.to_thread.run_sync(self._write, server, grant, False)

    @asynccontextmanager
    async def turn(self, server: str, task: str, wait: float) -> AsyncIterator[None]:
        """Lets one user of the file at a time do `task` for `server`, in any process.

        Raises `ConnectionFailed` if the turn has not come after `wait` seconds.
        """
        name = sha256(f"{task} {server}".encode()).hexdigest()[:16]
        give_up_at = anyio.current_time() + wait
        while True:
            with ExitStack() as held:
                with self._explained():
                    path = self._in_its_folder()
                    lock = path.with_name(f".{path.name}.{name}.lock")
                    is_ours = held.enter_context(file_lock(lock, wait=False))
                if is_ours:
                    yield
                    return
            if anyio.current_time() >= give_up_at:
                raise ConnectionFailed(f"Another program has not finished {task}.")
            await anyio.sleep(LOCK_POLL)

    def _write(self, server: str, grant: Grant | None, may_add: bool) -> None:
        with self._explained():
            path = self._in_its_folder()
            # Or processes would lose each other's entries.
            with file_lock(path.with_name(f".{path.name}.lock")):
                contents = self._read()
                if not (may_add or server in contents.grants):
                    return
                if grant is None:
                    del contents.grants[server]
                else:
                    contents.grants[server] = Raw(msgspec.json.encode(grant))
                _replace(path, msgspec.json.format(msgspec.json.encode(contents)))

    def _in_its_folder(self) -> Path:
        """The file's real path. Its folder is made if need be."""
        path = self._path.resolve()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path

    def _read(self) -> _Contents:
        try:
            data = decode_text(self._path.read_bytes())
        except FileNotFoundError:
            data = ""
        if not data.strip():
            return _Contents(FORMAT, {})
        version = msgspec.json.decode(data, type=_Version).format
        if version != FORMAT:
            raise SignInFailed(
                f"{self._path} has format {version}, and this arbormcp reads {FORMAT}. "
                "Upgrade it, or pass another token_file=."
            )
        contents = msgspec.json.decode(data, type=_Contents)
        if os.name == "posix" and self._path.stat().st_mode & 0o077:
            self._path.chmod(0o600)  # A copy or a backup has widened it.
        return contents

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SignInFailed(
                f"The token file {self._path} cannot be used: {error.strerror}."
            ) from None
        except (msgspec.DecodeError, ValueError):
            raise SignInFailed(
                f"{self._path} is not a token file. "
                "Delete it to sign in again, or pass another token_file=."
            ) from None


def _replace(path: Path, data: bytes) -> None:
    """The new file is private from its first byte, and whole before it is in place."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=path.name)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
