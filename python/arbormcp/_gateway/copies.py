"""Keeps several workers from splitting what an older server holds for its one client.

Each worker has its own child or session, and a caller's calls reach any worker. Nothing
tells whether such a server keeps state, so its operator has to say that it does not.
"""

from contextlib import suppress

import anyio

from arbormcp._client.connection import Connection, connect
from arbormcp._client.remote import Remote
from arbormcp._declare.node import ServerNode
from arbormcp._wire.errors import Error, StartupError
from arbormcp._wire.revisions import REVISIONS

from . import list_sync
from .mounts import Mount, places


def may_be_split(remote: Remote, workers: int) -> bool:
    """Whether that depends on what the server turns out to speak."""
    if workers == 1 or remote.stateless:
        return False
    return remote.revision is None or not REVISIONS[remote.revision].stateless


def refuse_callers_children(mount: Mount, workers: int) -> None:
    """Raises `StartupError`. Only a caller could start one, to see what it speaks."""
    remote = mount.remote
    if may_be_split(remote, workers) and remote._depends_on_caller and not remote.url:
        raise _refusal(mount)


def refusal_of(mount: Mount, connection: Connection) -> StartupError | None:
    """For a mount that may be split: the error, if this connection shows that it is."""
    if connection.revision.stateless or not connection.transport.has_session:
        return None
    return _refusal(mount)


async def try_copies(node: ServerNode, workers: int) -> None:
    """Raises the `StartupError` that the start would. It starts only what it must."""
    refusals: list[StartupError | None] = []

    async def greet(mount: Mount) -> None:
        with suppress(Error), anyio.move_on_after(list_sync.START_PATIENCE):
            async with connect(mount.remote, name=mount.name) as connection:
                refusals.append(refusal_of(mount, connection))

    mounts = [place.mount for place in places(node)]
    for mount in mounts:
        refuse_callers_children(mount, workers)
    async with anyio.create_task_group() as group:
        for mount in mounts:
            remote = mount.remote
            # An `httpx.Auth` may open a browser.
            needs_a_person = remote._depends_on_caller or remote.auth is not None
            if may_be_split(remote, workers) and not needs_a_person:
                group.start_soon(greet, mount)
    for refusal in filter(None, refusals):
        raise refusal


def _refusal(mount: Mount) -> StartupError:
    own = "session at" if mount.remote.url else "copy of"
    return StartupError(
        f"Each worker (MCP_WORKERS) would have its own {own} {mount.name!r}, so a "
        "caller's calls would not see what the earlier ones did. Use one worker. Or, "
        "if that server keeps nothing between calls, set its option stateless to true."
    )
