"""Logs what a child writes besides the protocol: redacted, and at a bounded rate."""

import os
import time
from collections import deque

from arbormcp._client.remote import Remote
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import MIN_SECRET_LENGTH, quote_secret_names, redact

from .child import INHERITED

log = get_logger("client")

MAX_LINE = 8192
LINES_PER_SECOND = 200
LINES_KEPT = 10


class ChildLog:
    """One child's stderr, and the lines of its stdout that are no messages."""

    def __init__(self, remote: Remote, label: str) -> None:
        self._label = label
        self._prefix = quote_secret_names(f"{label}: ")
        self._secrets = sorted(_secrets(remote.env), key=len, reverse=True)
        self._unfinished = b""
        self._last_lines: deque[bytes] = deque(maxlen=LINES_KEPT)
        self._second = 0
        self._logged = 0
        self._dropped = 0

    def stderr(self, chunk: bytes) -> None:
        """An empty chunk is the end."""
        *lines, rest = (self._unfinished + (chunk or b"\n")).split(b"\n")
        self._unfinished = rest[: MAX_LINE + 1]
        lines = [line for line in lines if line.strip()]
        self._last_lines.extend(lines)
        for line in self._admitted(lines):
            log.info("%s%s", self._prefix, self._text(line))
        if not chunk:
            self._report_dropped()

    def stray(self, line: bytes) -> None:
        if self._admitted([line]):
            log.warning("%s wrote to stdout: %s", self._label, self._text(line))

    def complain(self, problem: str) -> None:
        if self._admitted([b""]):
            log.warning("%s sent a bad message: %s", self._label, problem)

    def stderr_tail(self) -> str:
        """The end of stderr, which usually says why the child exited."""
        lines = [redact(self._text(line)) for line in self._last_lines]
        if not lines:
            return ""
        return "\n".join(["Its stderr ended with:", *lines])

    def _admitted(self, lines: list[bytes]) -> list[bytes]:
        if not lines:
            return lines
        second = int(time.monotonic())
        if second != self._second:
            self._report_dropped()
            self._second = second
            self._logged = 0
        admitted = lines[: LINES_PER_SECOND - self._logged]
        self._logged += len(admitted)
        self._dropped += len(lines) - len(admitted)
        return admitted

    def _report_dropped(self) -> None:
        if self._dropped:
            log.warning("%s%d lines were not logged", self._prefix, self._dropped)
            self._dropped = 0

    def _text(self, line: bytes) -> str:
        if len(line) > MAX_LINE:
            # Cut between words: the first half of a secret would not be recognized.
            line = line[:MAX_LINE].rpartition(b" ")[0] + b" [cut short]"
        text = line.decode(errors="replace").rstrip()
        for secret in self._secrets:
            text = text.replace(secret, "[REDACTED]")
        return text


def _secrets(env: dict[str, str]) -> set[str]:
    """Any value that the child was given may be a key, whatever its name."""
    secrets = set()
    for name, value in env.items():
        if name in INHERITED or os.path.exists(value):
            continue
        for line in value.splitlines():
            if len(line.strip()) >= MIN_SECRET_LENGTH:
                secrets.add(line.strip())
    return secrets
