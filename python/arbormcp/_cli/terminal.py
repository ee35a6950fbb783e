"""Text for a terminal, which must not obey what a server wrote."""

import re
import sys

from arbormcp._log.redaction import redact

# C0 and C1 controls but tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Control characters are shown as escapes."""
    return _CONTROLS.sub(
        lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r\n", "\n")
    )


def one_line(text: str) -> str:
    """Harmless, with each run of white space made one space."""
    return harmless(" ".join(text.split()))


def note(text: str, end: str = "\n") -> None:
    """Print to stderr, at once."""
    print(harmless(text), end=end, file=sys.stderr, flush=True)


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
