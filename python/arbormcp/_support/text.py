"""Small conversions and measures of text."""

import os
import re

# The estimate behind every count of a model's tokens, in UTF-8 bytes.
BYTES_PER_TOKEN = 4


def tokens_in(size: int) -> int:
    """About how many tokens a model reads in `size` bytes, rounded up."""
    return -(-size // BYTES_PER_TOKEN)


def without_accents(text: str) -> str:
    """`Café` gives `Cafe`. Letters of other scripts stay."""
    if text.isascii():
        return text
    import unicodedata

    letters = unicodedata.normalize("NFKD", text)
    return "".join(one for one in letters if not unicodedata.combining(one))


def plain_name(name: str) -> str:
    """The nearest server name that every host takes: `Café Shop` gives `Cafe-Shop`."""
    return "-".join(re.findall(r"[A-Za-z0-9_-]+", without_accents(name))) or "server"


def split_command(text: str) -> list[str]:
    """The words of a command, which no shell runs. Raises `ValueError`."""
    import shlex

    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if os.name == "nt":
        lexer.escape = ""  # backslashes separate folders
    return list(lexer)
