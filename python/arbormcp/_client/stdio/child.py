"""Starts a server's process with the environment meant for it, and stops it."""

import marshal
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import Process

from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.remote import Remote

# The supervisor's two signals take up to four seconds.
SIGNALS_SECONDS = 5.0

# What programs need to find their files and the user's browser, to speak the user's
# language, and to trust a company's certificates: without those, `npx` retries for
# minutes and says nothing.
INHERITED = frozenset(
    """
    BROWSER HOME LANG LANGUAGE LC_ALL LC_CTYPE LOGNAME PATH SHELL TERM TMPDIR TZ USER
    CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE
    XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME
    APPDATA COMSPEC HOMEDRIVE HOMEPATH LOCALAPPDATA PATHEXT PROCESSOR_ARCHITECTURE
    PROGRAMFILES SYSTEMDRIVE SYSTEMROOT TEMP TMP USERNAME USERPROFILE
    """.split()  # noqa: SIM905
)

_SUPERVISOR = Path(__file__).with_name("process_supervisor.py")


class Child:
    """A running server. `process` has its pipes, and `pid` is the server's own id.

    `kill_family` ends the server and its descendants at once.
    """

    def __init__(
        self, process: Process, pid: int, grace: float, kill_family: Callable[[], None]
    ) -> None:
        self.process = process
        self.pid = pid
        self._grace = grace
        self._kill_family = kill_family
        self._has_ended = False

    async def wait(self) -> int:
        """The exit status. What the server leaves running is ended."""
        status = await self.process.wait()
        if not self._has_ended:  # Only once: later on, the id may be another's.
            self._has_ended = True
            if self._may_have_left_processes(status):
                self._kill_family()
        return status

    def left_input_unread(self) -> bool:
        """Whether it certainly did. Ask this once it has exited."""
        return False

    def kill(self) -> None:
        """End it at once, with its descendants."""
        if self.process.returncode is None:
            self._kill_family()

    async def end_input(self) -> None:
        assert self.process.stdin is not None
        with suppress(OSError, anyio.BrokenResourceError):
            await self.process.stdin.aclose()

    async def stop(self) -> None:
        """End its input, and after the grace period the server. Call this shielded."""
        with anyio.move_on_after(self._grace):
            await self.end_input()
            await self.wait()
        if self.process.returncode is None:
            self._kill_family()
            with suppress(ProcessLookupError):
                self.process.kill()
        await self.wait()

    def _may_have_left_processes(self, status: int) -> bool:
        return True


class _SupervisedChild(Child):
    """`process` is the supervisor, which exits after the server's last process.

    When `control` closes, it waits for `grace`, then sends SIGTERM and then SIGKILL.
    """

    def __init__(
        self, process: Process, pid: int, grace: float, control: socket.socket
    ) -> None:
        kill_group = partial(_kill_group, pid)
        super().__init__(process, pid, grace + SIGNALS_SECONDS, kill_group)
        self._control = control

    def left_input_unread(self) -> bool:
        try:  # The supervisor has looked in the pipe.
            return bool(self._control.recv(1, socket.MSG_DONTWAIT))
        except OSError:
            return False

    async def stop(self) -> None:
        self._control.close()
        await super().stop()

    def _may_have_left_processes(self, status: int) -> bool:
        return status < 0  # The supervisor was killed, and could not do its work.


def _kill_group(leader: int) -> None:
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


async def start(remote: Remote, grace: float) -> Child:
    """Raises `ConnectionFailed`. If cancelled, it leaves no process behind."""
    env = {name: os.environ[name] for name in INHERITED if name in os.environ}
    env |= remote.env
    cwd = None
    if remote.cwd is not None:
        cwd = os.path.expanduser(remote.cwd)
        if not os.path.isdir(cwd):
            raise _not_started(remote, f"there is no directory {cwd}")
    try:
        if sys.platform == "win32":
            from .windows import Job

            job = Job()
            try:
                process = await job.start(remote.command, env, cwd)
            except OSError:
                job.kill()
                raise
            return Child(process, process.pid, grace, job.kill)
        if getattr(sys, "frozen", False):
            # `sys.executable` is the user's program, and cannot run the supervisor.
            with anyio.CancelScope(shield=True):
                process = await anyio.open_process(
                    remote.command, env=env, cwd=cwd, start_new_session=True
                )
            return Child(process, process.pid, grace, partial(_kill_group, process.pid))
        return await _start_with_supervisor(remote, env, cwd, grace)
    except OSError as error:
        raise _not_started(remote, error.strerror) from None


async def _start_with_supervisor(
    remote: Remote, env: dict[str, str], cwd: str | None, grace: float
) -> Child:
    control, theirs = socket.socketpair()
    supervisor = [sys.executable, "-I", "-S", str(_SUPERVISOR), str(theirs.fileno())]
    # Shielded, since each step is brief and leaves something that must be stopped.
    with anyio.CancelScope(shield=True):
        try:
            with theirs:
                # Out of reach of Ctrl-C, so that the server is stopped once, in order.
                process = await anyio.open_process(
                    supervisor, pass_fds=[theirs.fileno()], start_new_session=True
                )
            orders = marshal.dumps((remote.command, env, cwd, grace))
            report = await _order(control, orders)
        except BaseException:
            control.close()
            raise
        if isinstance(report, int):
            return _SupervisedChild(process, report, grace, control)
        control.close()
        await process.aclose()
    raise _not_started(remote, report)


async def _order(control: socket.socket, orders: bytes) -> object:
    """The server's process id, or the reason why it did not start."""
    with suppress(OSError, EOFError), anyio.move_on_after(60):
        control.sendall(orders)
        await anyio.wait_readable(control)
        # Unbuffered, since another report may follow.
        with control.makefile("rb", buffering=0) as reports:
            return marshal.load(reports)
    return f"{sys.executable} could not run its supervisor"


def _not_started(remote: Remote, reason: object) -> ConnectionFailed:
    return ConnectionFailed(f"{remote.command[0]} could not be started: {reason}.")
