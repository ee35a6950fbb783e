"""Text for a terminal, which must not obey what a server wrote."""

import json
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
    return harmless(" ".join(text.split()))


def note(text: str, end: str = "\n") -> None:
    print(harmless(text), end=end, file=sys.stderr, flush=True)


def complain(message: str) -> None:
    note("arbormcp: " + one_line(redact(message)))


def print_json(value: object) -> None:
    """In ASCII, which is exact in any encoding and holds no control character."""
    print(json.dumps(value, indent=2))
