"""Keeps grants between runs, in a file that only the user can read. It blocks."""

import os
import sys
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from arbormcp._client.errors import SignInFailed

from .grants import Grant

FORMAT = 1


class _Version(Struct):
    format: int


class _Contents(Struct):
    """Other servers' entries stay raw, so writing one loses nothing of the rest."""

    format: int
    grants: dict[str, Raw]


def default_path() -> Path:
    folder = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    if sys.platform == "win32":
        folder = os.environ.get("LOCALAPPDATA") or folder
    return Path(folder).expanduser() / "arbormcp" / "tokens.json"


class TokenFile:
    """Raises `SignInFailed` for a file that it cannot use, and never replaces one."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self, server: str) -> Grant | None:
        with self._explained():
            entry = self._read().grants.get(server)
            if entry is None:
                return None
            return msgspec.json.decode(entry, type=Grant)

    def save(self, server: str, grant: Grant) -> None:
        with self._explained():
            path = self._path.resolve()
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _locked(path.parent):
                contents = self._read()
                contents.grants[server] = Raw(msgspec.json.encode(grant))
                _replace(path, msgspec.json.format(msgspec.json.encode(contents)))

    def _read(self) -> _Contents:
        try:
            data = self._path.read_bytes().removeprefix(BOM_UTF8)
        except FileNotFoundError:
            data = b""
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
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise SignInFailed(
                f"{self._path} is not a token file. "
                "Delete it to sign in again, or pass another token_file=."
            ) from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Against other processes, which would otherwise lose each other's entries."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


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
