"""Starts a server's process on Windows, inside a job object that ends its descendants.

Windows closes a process's handles however it ends, and closing the job's last handle
ends every process in it. So no supervisor is needed here.
"""

import ctypes
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from ctypes import wintypes

import anyio
from anyio.abc import Process

assert sys.platform == "win32"

_CREATE_SUSPENDED = 0x4
_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE, _BREAKAWAY_OK = 0x2000, 0x800
_MAY_ASSIGN_AND_RESUME = 0x100 | 0x1 | 0x800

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
        limits = _Limits(flags=_KILL_ON_JOB_CLOSE | _BREAKAWAY_OK)
        _checked(
            _kernel.SetInformationJobObject(
                self._handle,
                _EXTENDED_LIMIT_INFORMATION,
                ctypes.byref(limits),
                ctypes.sizeof(limits),
            )
        )

    async def start(
        self, command: Sequence[str], env: dict[str, str], cwd: str | None
    ) -> Process:
        # Windows finds `npx.cmd` only by its full name.
        program = shutil.which(command[0], path=env.get("PATH")) or command[0]
        words = [program, *command[1:]]
        is_batch_file = program.lower().endswith((".cmd", ".bat"))
        # Suspended, so that it starts nothing before it is in the job. Shielded, since
        # a suspended process outside the job would stay for good.
        with anyio.CancelScope(shield=True):
            process = await anyio.open_process(
                _line_for_cmd(words) if is_batch_file else words,
                env=env,
                cwd=cwd,
                creationflags=_CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP,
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
            _kernel.CloseHandle(self._handle)
            self._handle = wintypes.HANDLE()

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


def _line_for_cmd(words: Sequence[str]) -> str:
    """A command line in which each word stays text, though cmd.exe reads it.

    Inside quotes, `&`, `|`, `<`, `>` and `^` are plain. A quote is doubled, which
    keeps cmd.exe inside the quotes, and which programs read as one quote.
    """
    quoted = []
    for word in words:
        if "\n" in word or "\r" in word:
            raise OSError(0, "a .cmd file cannot take an argument of several lines")
        # Programs halve the backslashes that stand before a quote.
        word = re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word)
        # cmd.exe fills in %NAME% even inside quotes, and has no escape for it. An
        # empty slice of a variable that always exists keeps the two signs apart.
        quoted.append('"' + word.replace("%", "%%cd:~,%") + '"')
    return " ".join(quoted)
