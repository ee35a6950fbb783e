"""Starts a process on Windows, inside a job object that ends its descendants.

Windows closes a process's handles however it ends, and closing the job's last handle
ends every process in it. So no supervisor is needed here.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from ctypes import wintypes
from typing import Any

import anyio
from anyio.abc import Process

from arbormcp._support.text import double_quoted

assert sys.platform == "win32"

_CREATE_SUSPENDED = 0x4
_FILE_NOT_FOUND = 2
_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE, _BREAKAWAY_OK = 0x2000, 0x800
_MAY_ASSIGN_AND_RESUME = 0x100 | 0x1 | 0x800
_LINE = "ARBORMCP_COMMAND_LINE"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION. Only its flags are set."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("process_limit", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("priority", wintypes.DWORD * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class Job:
    """A process and all that it starts. Raises OSError."""

    def __init__(self) -> None:
        self._handle = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        self._set_flags(_KILL_ON_JOB_CLOSE | _BREAKAWAY_OK)

    async def start(
        self, command: Sequence[str], env: dict[str, str], cwd: str | None
    ) -> Process:
        program = command[0]
        if cwd is not None and os.path.dirname(program):
            program = os.path.abspath(os.path.join(cwd, program))  # As on POSIX.
        # Windows finds `npx.cmd` only by its full name.
        program = shutil.which(program, path=env.get("PATH")) or program
        words = [program, *command[1:]]
        # Windows ignores dots and spaces at the end of a name.
        if program.lower().rstrip(". ").endswith((".cmd", ".bat")):
            if not os.path.isfile(program):
                raise ctypes.WinError(_FILE_NOT_FOUND)
            words, env = _through_cmd([os.path.abspath(program), *command[1:]], env)
        return await self.open_process(words, env=env, cwd=cwd)

    async def open_process(self, command: str | list[str], **options: Any) -> Process:
        """As `anyio.open_process`, so a string is run by the shell."""
        # Suspended, so that it starts nothing before it is in the job. Shielded, since
        # a suspended process outside the job would stay for good.
        with anyio.CancelScope(shield=True):
            process = await anyio.open_process(
                command,
                creationflags=_CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP,
                **options,
            )
            try:
                self._adopt_and_resume(process.pid)
            except OSError:
                process.kill()
                await process.aclose()
                raise
        return process

    def kill(self) -> None:
        """End every process in the job. A second call does nothing."""
        if self._handle:
            _kernel.TerminateJobObject(self._handle, 1)
            self._close()

    def release(self) -> None:
        """Let the processes that are left run on. After `kill`, this does nothing."""
        if self._handle:
            self._set_flags(_BREAKAWAY_OK)
            self._close()

    def _close(self) -> None:
        _kernel.CloseHandle(self._handle)
        self._handle = wintypes.HANDLE()

    def _set_flags(self, flags: int) -> None:
        limits = _Limits(flags=flags)
        _checked(
            _kernel.SetInformationJobObject(
                self._handle,
                _EXTENDED_LIMIT_INFORMATION,
                ctypes.byref(limits),
                ctypes.sizeof(limits),
            )
        )

    def _adopt_and_resume(self, pid: int) -> None:
        opened = _kernel.OpenProcess(_MAY_ASSIGN_AND_RESUME, False, pid)
        process = wintypes.HANDLE(_checked(opened))
        try:
            _checked(_kernel.AssignProcessToJobObject(self._handle, process))
            ctypes.WinDLL("ntdll").NtResumeProcess(process)
        finally:
            _kernel.CloseHandle(process)


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _through_cmd(
    words: Sequence[str], env: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a batch file, with each word as text.

    cmd.exe fills in %NAME% even inside quotes, and has no escape for it. But it does so
    only once, so the line is itself given as a variable. The switches overrule the
    registry, which may have it fill in !NAME! too, or run an AutoRun command.
    """
    if any("\n" in word or "\r" in word for word in words):
        raise OSError(0, "a .cmd file cannot take an argument of several lines")
    shell = os.path.join(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
    line = " ".join(map(double_quoted, words))
    return [shell, "/d", "/v:off", "/c", f"%{_LINE}%"], env | {_LINE: line}
