"""The one rule for characters that a person would not see, or that steer a display.

Logs, the terminal, confirmations and pages all show a stranger's text through it.
"""

import re

# Controls but for tab and newline, surrogates, annotation marks, the blank braille
# pattern, and all that Unicode calls a Default_Ignorable_Code_Point:
# zero-width, bidirectional and tag characters, fillers and variation selectors.
_HIDDEN = (
    r"\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f"
    r"\u200b-\u200f\u202a-\u202e\u2060-\u206f\u2800\u3164\ud800-\udfff\ufe00-\ufe0f"
    r"\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    r"\U000e0000-\U000e0fff"
)
# Emoji, Persian and the Indic scripts are spelt with one selector or joiner after a
# character, and a keycap with one before its frame.
_SPELLING = (
    rf"(?<=[^\x00-\xa0{_HIDDEN}])(?:[\ufe0e\ufe0f]\u200d?|[\u200c\u200d])"
    r"|\ufe0f\u20e3"
)
# Compiled on first use, which a server that logs only ASCII never comes to.
_PATTERN = rf"(?=[{_HIDDEN}])(?:({_SPELLING})|.)"
_SPACING = str.maketrans(
    {"\n": r"\n", "\r": r"\r", "\t": r"\t", "\u2028": r"\u2028", "\u2029": r"\u2029"}
)


def escape_hidden(text: str) -> str:
    """With each hidden character as a JSON escape. Tabs and newlines stay."""
    if text.isascii() and text.isprintable():
        return text
    lines = text.replace("\r\n", "\n")
    return re.sub(_PATTERN, lambda found: found[1] or _escape(found[0]), lines)


def on_one_line(text: str) -> str:
    """As `escape_hidden`, with tabs and line breaks escaped too. JSON stays JSON."""
    if not text.isprintable():
        text = text.translate(_SPACING)
    return escape_hidden(text)


def without_hidden(text: str) -> str:
    return re.sub(_PATTERN, lambda found: found[1] or "", text)


def _escape(character: str) -> str:
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2)
    return "".join(f"\\u{unit}" for unit in units.split())
