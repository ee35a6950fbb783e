"""Small conversions and measures of text."""

import os
import re

# The estimate behind every count of a model's tokens, in UTF-8 bytes.
BYTES_PER_TOKEN = 4
# The longest name of a tool that every host accepts.
MAX_TOOL_NAME = 64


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


def with_hash(name: str, identity: str, limit: int = MAX_TOOL_NAME) -> str:
    """The name, cut to `limit` if it must be, and ending in a hash of `identity`."""
    from hashlib import sha256

    ending = "_" + sha256(identity.encode(errors="replace")).hexdigest()[:8]
    return name.removesuffix(ending)[: max(limit - len(ending), 0)] + ending


def split_command(text: str) -> list[str]:
    """The words of a command, which no shell runs. Raises `ValueError`."""
    import shlex

    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if os.name == "nt":
        lexer.escape = ""  # backslashes separate folders
    return list(lexer)
