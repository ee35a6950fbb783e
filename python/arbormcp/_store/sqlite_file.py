"""Finds, creates and opens the SQLite file that `MCP_STORE_URL` names."""

import os
import re
import sqlite3
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from arbormcp._support.signing import random_id
from arbormcp._wire.errors import StartupError

from .store import TIMEOUT

APPLICATION_ID = int.from_bytes(b"Amcp")
FILE_FORMAT = 1
# Hosts start several copies of a server at once, and one of them creates the tables.
START_TIMEOUT = 10.0
MAX_IDLE_LOG_BYTES = 16 * 1024 * 1024

# Times are seconds since the epoch. AUTOINCREMENT never gives a number twice.
_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FILE_FORMAT};
CREATE TABLE state_key (value TEXT NOT NULL);
CREATE TABLE records (
    server TEXT NOT NULL, key BLOB NOT NULL, expires REAL NOT NULL, value BLOB NOT NULL,
    PRIMARY KEY (server, key)
);
CREATE INDEX records_by_expiry ON records (expires);
CREATE TABLE broadcasts (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    server TEXT NOT NULL, expires REAL NOT NULL, message BLOB NOT NULL
);
CREATE INDEX broadcasts_by_expiry ON broadcasts (expires);
CREATE TABLE queue (
    receipt INTEGER PRIMARY KEY AUTOINCREMENT,
    server TEXT NOT NULL, hidden_until REAL NOT NULL, item TEXT NOT NULL
);
CREATE INDEX queue_by_time ON queue (server, hidden_until)
"""
_CAUSES = {
    "SQLITE_BUSY": "another process keeps it locked",
    "SQLITE_CANTOPEN": "it, or its folder, may not be written to",
    "SQLITE_CORRUPT": "it is damaged",
    "SQLITE_FULL": "the disk is full",
    "SQLITE_IOERR": "the disk is full or failing",
    "SQLITE_NOTADB": "it is not an SQLite database. Name a new file",
    "SQLITE_READONLY": "it, its folder or its disk is read-only",
}


def path_in(url: str) -> Path:
    """The file of `sqlite:///FILE`, taken as it is typed. Raises `StartupError`."""
    typed = url.removeprefix("sqlite://")
    name = typed.removeprefix("/")
    if sys.platform == "win32":
        name = re.sub(r"^/(?=[A-Za-z]:)", "", name)
    elif re.match(r"[A-Za-z]:[\\/]", name):
        raise StartupError(f"MCP_STORE_URL names {name}, which is a path of Windows.")
    if name in ("", ":memory:") or re.search(r"\?\w+=", name):
        raise StartupError(
            "MCP_STORE_URL must name a file and no options, as in sqlite:///state.db."
        )
    path = Path(os.path.expanduser(name))
    # To SQLAlchemy, sqlite:///var/state.db is relative. As a file: URL, it is not.
    if typed.startswith("/") and not path.is_absolute() and len(path.parts) > 1:
        absolute = Path("/", path)
        if not os.path.isdir(path.parent) and os.path.isdir(absolute.parent):
            path = absolute
        elif os.path.isfile(absolute) and absolute.resolve() != path.resolve():
            raise StartupError(
                f"MCP_STORE_URL could mean two files. Write sqlite:///{absolute} or "
                f"sqlite:///{path.resolve()}."
            )
    # The log and the doorbells lie beside the file, and not beside a link to it.
    return path.resolve()


def read_state_key(path: Path) -> str:
    """The key that was made with the file. Raises `StartupError`."""
    with closing(open_database(path)) as database, reported_at_start(path):
        key: str = database.execute("SELECT value FROM state_key").fetchone()[0]
        return key


def open_database(path: Path) -> sqlite3.Connection:
    """Creates the file if need be, and leaves alone one that is not ours.

    Raises `StartupError`.
    """
    with reported_at_start(path):
        if not path.parent.is_dir():
            raise _Unusable(f"the folder {path.parent} does not exist")
        if path.is_dir():
            raise _Unusable("it is a folder. Name a file in it")
        # Only a new file is opened here: closing a descriptor would drop the locks
        # that other connections of this process hold.
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        database = sqlite3.connect(
            path, TIMEOUT, isolation_level=None, check_same_thread=False
        )
        try:
            _prepare_patiently(database, path)
        except BaseException:
            database.close()
            raise
        return database


def cause_of(error: Exception) -> str:
    """Why the file failed, as a clause."""
    if isinstance(error, OSError):
        return (error.strerror or str(error)).lower()
    return _CAUSES.get(_code_of(error), str(error))


@contextmanager
def reported_at_start(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, _Unusable) as error:
        raise StartupError(
            f"Cannot use {path} as the store (MCP_STORE_URL): {cause_of(error)}."
        ) from None


class _Unusable(Exception):
    pass


def _code_of(error: Exception) -> str:
    """SQLite's primary result code, without the detail that an extended one adds."""
    return "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])


def _prepare_patiently(database: sqlite3.Connection, path: Path) -> None:
    """A change of journal mode fails at once if it meets a lock, and does not wait."""
    deadline = time.monotonic() + START_TIMEOUT
    while True:
        try:
            return _prepare(database, path)
        except sqlite3.OperationalError as error:
            if _code_of(error) != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    is_new = _is_new(database)
    _make_private(path)
    if not os.access(path, os.W_OK):  # SQLite would say so only at the first write.
        raise _Unusable(_CAUSES["SQLITE_READONLY"])
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = FULL")  # A commit outlasts a power cut.
    database.execute(f"PRAGMA journal_size_limit = {MAX_IDLE_LOG_BYTES}")
    if is_new:
        with database:
            database.execute("BEGIN IMMEDIATE")
            if _is_new(database):  # Another process may have had the lock first.
                for statement in _SCHEMA.split(";"):
                    database.execute(statement)
                database.execute("INSERT INTO state_key VALUES (?)", [random_id(32)])


def _is_new(database: sqlite3.Connection) -> bool:
    """Raises if it is another program's, or of a later format."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application or version or tables):
        return True
    if application != APPLICATION_ID:
        raise _Unusable("it is another program's database. Name a new file")
    if version != FILE_FORMAT:
        raise _Unusable(
            f"it has format {version}, and this release of arbormcp reads format "
            f"{FILE_FORMAT}"
        )
    return False


def _make_private(path: Path) -> None:
    """SQLite gives a new log and index the mode of the file, but not existing ones."""
    if sys.platform == "win32":  # There a file has the permissions of its folder.
        return
    for suffix in "", "-wal", "-shm":
        file = path.with_name(path.name + suffix)
        with suppress(FileNotFoundError):
            mode = stat.S_IMODE(file.stat().st_mode)
            if mode & 0o077:
                file.chmod(mode & 0o700)
