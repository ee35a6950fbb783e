"""An `auth=` that gets its headers from a command: the `headersHelper` of hosts."""

import os
import signal
import subprocess
import sys
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import anyio
import httpx
import msgspec
from anyio.abc import Process

from arbormcp._client.errors import ConnectionFailed
from arbormcp._http.headers import checked
from arbormcp._log.redaction import touch_secrets
from arbormcp._support.documents import decode_text
from arbormcp._support.settings import MIB

HELPER_SECONDS = 10
MAX_HELPER_OUTPUT = MIB


class HeadersHelper(httpx.Auth):
    """Runs `command` in a shell before the first request, and again after a refusal.

    What it prints, a JSON object, is added to `headers`. A request raises
    `ConnectionFailed` if the command fails.
    """

    def __init__(
        self, command: str, cwd: str, env: Mapping[str, str], headers: Mapping[str, str]
    ) -> None:
        self._command, self._cwd, self._env = command, cwd, env
        self._fixed = checked(headers)
        self._headers: dict[str, str] | None = None
        self._lock = anyio.Lock()

    async def async_auth_flow(
        self, request: httpx.Request
    ) -> AsyncGenerator[httpx.Request, httpx.Response]:
        sent = await self._other_than(None)
        request.headers.update(sent)
        response = yield request
        if response.status_code in (401, 403):
            fresh = await self._other_than(sent)
            if fresh != sent:
                for name in sent:
                    del request.headers[name]
                request.headers.update(fresh)
                yield request

    async def _other_than(self, refused: dict[str, str] | None) -> dict[str, str]:
        if self._headers is not None and self._headers is not refused:
            return self._headers
        # Requests that were refused together wait here, so the command runs once.
        async with self._lock:
            if self._headers is None or self._headers is refused:
                self._headers = self._fixed | _parsed(await self._output())
            return self._headers

    async def _output(self) -> bytes:
        output = bytearray()
        async with AsyncExitStack() as stack:
            try:
                process, kill_family = await self._start(stack)
            except OSError as error:
                raise _failure(f"could not be started: {error.strerror}") from None
            await stack.enter_async_context(process)
            assert process.stdout is not None
            try:
                with anyio.fail_after(HELPER_SECONDS):
                    async for chunk in process.stdout:
                        output += chunk
                        if len(output) > MAX_HELPER_OUTPUT:
                            raise _failure("printed over 1 MiB")
                    status = await process.wait()
            except BaseException as error:
                with suppress(OSError):
                    kill_family()
                    process.kill()
                if isinstance(error, TimeoutError):
                    raise _failure(f"took over {HELPER_SECONDS} s") from None
                raise
        if status:
            raise _failure(f"exited with status {status}")
        return bytes(output)

    async def _start(self, stack: AsyncExitStack) -> tuple[Process, Callable[[], None]]:
        """The shell, and a function that ends it with all that it has started."""
        options: dict[str, Any] = {
            "cwd": self._cwd,
            "env": {**os.environ, **self._env},
            "stdin": subprocess.DEVNULL,
            "stderr": None,
        }
        if sys.platform == "win32":
            from arbormcp._client.stdio.windows import Job

            job = Job()
            stack.callback(job.release)  # It may have started a browser or an agent.
            return await job.open_process(self._command, **options), job.kill
        process = await anyio.open_process(
            self._command, start_new_session=True, **options
        )
        return process, partial(os.killpg, process.pid, signal.SIGKILL)


def _parsed(output: bytes) -> dict[str, str]:
    """The errors leave out what was printed, which is a secret."""
    try:
        headers = checked(msgspec.json.decode(decode_text(output), type=dict[str, str]))
    except (ValueError, msgspec.DecodeError):
        raise _failure("must print a JSON object of header names and values") from None
    touch_secrets(headers.values())
    return headers


def _failure(problem: str) -> ConnectionFailed:
    return ConnectionFailed(f"The command in headersHelper {problem}.")
