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


def for_shell(*words: str) -> str:
    """A command that the user can paste into their shell.

    On Windows that is PowerShell. cmd.exe reads the same words from it, except where
    one has a `$`, a backtick, a curly quote or `%NAME%`, and runs none of them.
    """
    import shlex

    if os.name != "nt":
        return shlex.join(words)
    return " ".join(
        word
        if re.fullmatch(r"[\w=:./\\-]+", word)
        else double_quoted(re.sub("[$`\u201c-\u201e]", r"`\g<0>", word))
        for word in words
    )


def double_quoted(word: str) -> str:
    """One word of a Windows command line, in which `&`, `|`, `<`, `>` and `^` are text.

    A quote is doubled, which keeps a shell inside the quotes, and which programs read
    as one quote. They also halve the backslashes that stand before a quote.
    """
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word) + '"'
