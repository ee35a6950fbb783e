"""Text for a terminal, which must not obey what a server wrote."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from arbormcp._log.hidden_characters import escape_hidden
from arbormcp._log.redaction import redact

_warnings: list[str] = []


def one_line(text: str) -> str:
    """With hidden characters escaped, and each run of white space made one space."""
    return escape_hidden(" ".join(text.split()))


def note(text: str, end: str = "\n") -> None:
    """Print to stderr, at once."""
    print(escape_hidden(text), end=end, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Report in one line something that does not stop the command."""
    _warnings.append(message)
    note("warning: " + one_line(redact(message)))


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """Gives each warning that is printed: ours, Python's, and those of our loggers."""
    make_record = logging.getLogRecordFactory()

    def recording(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        # Not a handler, which would change where and whether the record is printed.
        if str(record.name).startswith("arbormcp") and record.levelno > logging.INFO:
            _warnings.append(str(record.msg))
        return record

    _warnings.clear()
    logging.setLogRecordFactory(recording)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, _, file, line, *rest: warn(
                f"{file}:{line}: {message}"
            )
            yield _warnings
    finally:
        logging.setLogRecordFactory(make_record)


def complain(message: str) -> None:
    """Report a failure in one line, without its secrets."""
    note("arbormcp: " + one_line(redact(message)))


def counted(count: int, noun: str) -> str:
    """As in "1 tool" and "2 tools"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def print_json(value: object) -> None:
    """In ASCII, which is exact in any encoding and holds no control character."""
    import json

    print(json.dumps(value, indent=2))
