"""A local target, as a child process."""

import codecs
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import msgspec
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from arbormcp._client.base import Json
from arbormcp._wire.errors import Error

from .session import MAX_MESSAGE_BYTES, TOO_LARGE, Session
from .terminal import note

# -P: a file in the current directory must not stand in for one of our imports.
RUN = [sys.executable, "-P", "-m", "arbormcp", "run"]
EXIT_SECONDS = 60

_CLOSED = anyio.BrokenResourceError, anyio.IncompleteRead, OSError


@asynccontextmanager
async def start(target: str) -> AsyncIterator["StdioLink"]:
    command = [*RUN, "--transport", "stdio", target]
    # Out of reach of Ctrl-C, so that it is stopped once, by us, and cleans up.
    async with await anyio.open_process(command, start_new_session=True) as process:
        link = StdioLink(process)
        async with anyio.create_task_group() as group:
            group.start_soon(link.relay_errors)
            try:
                yield link
            finally:
                with anyio.move_on_after(EXIT_SECONDS, shield=True):
                    await link.close()
                if process.returncode is None:
                    process.kill()


class StdioLink:
    def __init__(self, process: Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._input, self._errors = (
            process,
            process.stdin,
            process.stderr,
        )
        self._output = BufferedByteReceiveStream(process.stdout)
        self._pending: int | None = None
        self._last_errors = ""
        self._relaying = anyio.CancelScope(
            shield=True
        )  # what it says while stopping matters too
        self._relayed = anyio.Event()

    async def exchange(self, message: Json, session: Session) -> Json | None:
        try:
            await self._send(message)
            if "id" not in message or "method" not in message:
                return None
            self._pending = message["id"]
            while True:
                received: Json = msgspec.json.decode(
                    await self._output.receive_until(b"\n", MAX_MESSAGE_BYTES)
                )
                if await session.is_reply(received, message):
                    self._pending = None
                    return received
        except anyio.DelimiterNotFound:
            raise Error(TOO_LARGE) from None
        except _CLOSED:
            status = await self._exit_status()
            if self._last_errors.rstrip().rpartition("\n")[2].startswith("arbormcp: "):
                raise Error from None
            raise Error(
                f"The server exited with status {status} before it answered."
            ) from None

    async def relay_errors(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with self._relaying:
            async for chunk in self._errors:
                text = decoder.decode(chunk)
                self._last_errors = (self._last_errors + text)[-65536:]
                note(text, end="")
        self._relayed.set()

    async def close(self) -> None:
        try:
            with suppress(*_CLOSED):
                if self._pending is not None:
                    params = {"requestId": self._pending}
                    await self._send(
                        {
                            "jsonrpc": "2.0",
                            "method": "notifications/cancelled",
                            "params": params,
                        }
                    )
                await self._input.aclose()
            await self._exit_status()
        finally:
            self._relaying.cancel()

    async def _exit_status(self) -> int:
        status = await self._process.wait()
        with anyio.move_on_after(
            1
        ):  # a process that the server started may hold the pipe open
            await self._relayed.wait()
        return status

    async def _send(self, message: Json) -> None:
        await self._input.send(msgspec.json.encode(message) + b"\n")
