"""Starts a server's process with the environment meant for it, and stops it."""

import marshal
import os
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import Process

from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.remote import Remote

# The supervisor's two signals take up to four seconds.
SIGNALS_SECONDS = 5.0

# What programs need to find their files, to speak the user's language, and to trust
# a company's certificates: without those, `npx` retries for minutes and says nothing.
INHERITED = frozenset(
    """
    HOME LANG LANGUAGE LC_ALL LC_CTYPE LOGNAME PATH SHELL TERM TMPDIR TZ USER
    CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE
    XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME
    APPDATA COMSPEC HOMEDRIVE HOMEPATH LOCALAPPDATA PATHEXT PROCESSOR_ARCHITECTURE
    PROGRAMFILES SYSTEMDRIVE SYSTEMROOT TEMP TMP USERNAME USERPROFILE
    """.split()  # noqa: SIM905
)

_SUPERVISOR = Path(__file__).with_name("process_supervisor.py")


class Child:
    """A running server. `process` has its pipes, and `pid` is the server's own id.

    On POSIX, `process` is the supervisor. It exits after the server's last process.
    """

    def __init__(
        self, process: Process, pid: int, control: socket.socket | None, grace: float
    ) -> None:
        self.process = process
        self.pid = pid
        self._control = control
        self._grace = grace

    async def wait(self) -> int:
        """The exit status."""
        status = await self.process.wait()
        if status < 0 and self._control is not None:
            # The supervisor was killed, and could not do its work.
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        return status

    def left_input_unread(self) -> bool:
        """Ask this once it has exited, when the supervisor has looked in the pipe."""
        if self._control is None:
            return False
        try:
            return bool(self._control.recv(1, socket.MSG_DONTWAIT))
        except OSError:
            return False

    def kill(self) -> None:
        """SIGKILL to the server's group. The supervisor then ends what is left."""
        if self.process.returncode is not None:  # The id may be another's by now.
            return
        with suppress(OSError):
            if self._control is None:
                self.process.kill()
            else:
                os.killpg(self.pid, signal.SIGKILL)

    async def stop(self) -> None:
        """End its input; after the grace SIGTERM, then SIGKILL. Call this shielded."""
        patience = self._grace
        if self._control is not None:
            self._control.close()
            patience += SIGNALS_SECONDS
        with anyio.move_on_after(patience):
            assert self.process.stdin is not None
            with suppress(OSError, anyio.BrokenResourceError):
                await self.process.stdin.aclose()
            await self.process.wait()
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                self.process.kill()
            await self.wait()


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
        if os.name == "posix":
            return await _start_with_supervisor(remote, env, cwd, grace)
        # Windows finds `npx.cmd` only by its full name.
        program, *arguments = remote.command
        program = shutil.which(program, path=env.get("PATH")) or program
        process = await anyio.open_process([program, *arguments], env=env, cwd=cwd)
        return Child(process, process.pid, None, grace)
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
            return Child(process, report, control, grace)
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
