"""Chooses the store that `MCP_STORE_URL` names, and imports only that one."""

from .store import Store


def shared_store(url: str, server_name: str) -> Store:
    """Connects to nothing yet. Raises `StartupError`."""
    if url.startswith("sqlite:"):
        from .sqlite import SQLiteStore
        from .sqlite_file import path_in

        return SQLiteStore(path_in(url), server_name)
    from .redis import RedisStore

    return RedisStore(url, server_name)


def stored_state_keys(url: str) -> tuple[str] | None:
    """The key in an SQLite store, whose file is made if need be.

    Redis keeps none: it is seldom as private as a file, and may be down at start-up.
    """
    if not url.startswith("sqlite:"):
        return None
    from .sqlite_file import path_in, read_state_key

    return (read_state_key(path_in(url)),)
