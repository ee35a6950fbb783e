"""The file that keeps `durable=` and `once=` calls when `MCP_STORE_URL` is not set.

It is opened apart from the server's store, which is chosen before plugins and remote
servers have brought their tools.
"""

from urllib.parse import quote

import anyio

from arbormcp._core.methods.server_run import ServerRun
from arbormcp._log.logger import get_logger
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._store.sqlite import SQLiteStore
from arbormcp._support.documents import state_folder
from arbormcp._support.signing import digest
from arbormcp._wire.errors import Refusal, StartupError

from .runner import Runner
from .set_up import SetUp

MAX_FILE_NAME = 100

log = get_logger("arbormcp.tasks")


class DefaultStore:
    """One file for each server name, shared by all copies and set-ups of it."""

    def __init__(self, run: ServerRun) -> None:
        name = quote(run.options.name, safe="")
        if len(name) > MAX_FILE_NAME:
            name = digest(name)
        self._run = run
        self._path = state_folder() / f"tasks-{name}.db"
        self._set_up = SetUp()
        store = SQLiteStore(self._path, run.options.name, queue=self._set_up.digest)
        self._broadcasts = Broadcasts(store)
        self._runner = Runner(run, store, self._broadcasts.emit, self._set_up)
        self._broadcasts.handlers["task_answers"] = self._runner.on_answers
        self._broadcasts.handlers["task_cancel"] = self._runner.on_cancel
        self._tried = anyio.Event()
        self._problem: Exception | None = None
        run.spawn(self._hold_open)

    async def opened(self) -> Runner:
        """Raises `StartupError` if the file cannot be used."""
        await self._tried.wait()
        if self._problem is not None:
            raise StartupError(
                f"Tools with durable= or once= need a store, and {self._path} cannot "
                f"be one. Set MCP_STORE_URL. {self._problem}"
            )
        return self._runner

    async def _hold_open(self) -> None:
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            async with self._broadcasts.connected():
                await self._set_up.register(self._broadcasts.store)
                self._broadcasts.resyncs.append(self._runner.resync)
                if self._run.transport == "http":
                    log.warning(
                        "Calls with once= are kept in %s, which other machines cannot "
                        "see and a deploy may discard. Set MCP_STORE_URL",
                        self._path,
                    )
                self._tried.set()
                await anyio.sleep_forever()
        except* (OSError, Refusal, StartupError) as problems:
            self._problem = problems.exceptions[0]
            self._tried.set()
