"""Keeps several workers from each having a copy of a server that may keep state.

A caller's calls reach any worker, so a write would land in one copy and a read in
another. Nothing tells whether a server keeps state. So unless its `Remote` says that it
is `stateless`, the first worker that has it as a child, or gets a session at its URL,
becomes the only one until that server is unmounted.
"""

import math

from arbormcp._core.methods.server_run import ServerRun
from arbormcp._log.logger import get_logger
from arbormcp._loops.waiting import poll_while

from .mounts import Mount

log = get_logger("arbormcp.gateway")


class Copies:
    """The servers for whose sake this worker has to be the only one."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run
        self._stateful: set[str] = set()  # The `instance` of each `Upstream`.

    def claim(self, instance: str, mount: Mount) -> bool:
        """False if another worker is the one to have this server."""
        lock = self._run.sole_worker
        if lock is None or mount.remote.stateless:
            return True
        self._stateful.add(instance)
        if not lock.is_held and lock.take():
            log.warning(
                "One worker serves in place of %d, since each would have its own "
                "copy of what %s keeps between calls. If it keeps nothing, set its "
                "option stateless to true",
                self._run.options.workers,
                mount.name,
            )
        return lock.is_held

    def forget(self, instance: str) -> None:
        self._stateful.discard(instance)
        if self._run.sole_worker is not None and not self._stateful:
            self._run.sole_worker.release()

    async def wait_if_spare(self) -> None:
        """Keeps a worker that is about to be retired from taking any connection."""
        if (lock := self._run.sole_worker) and self._stateful:
            await poll_while(lambda: not lock.take(), math.inf)
