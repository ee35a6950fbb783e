"""What kind of thing a TARGET names, told without loading it."""

import os
import shlex
import shutil
from pathlib import Path

_DOCUMENTS = (".toml", ".json", ".jsonc", ".yaml", ".yml")


def is_url(target: str) -> bool:
    scheme, separator, _ = target.strip().partition("://")
    return bool(separator) and " " not in scheme


def is_document(target: str) -> bool:
    """Whether the target is a file of data, as opposed to Python."""
    return target.lower().endswith(_DOCUMENTS)


def is_document_url(target: str) -> bool:
    """Whether the target is the URL of an OpenAPI document, and not of a server."""
    path = target.partition("?")[0].strip().lower()
    if not is_url(target) or path.endswith("/mcp.json"):
        return False
    return path.endswith((".json", ".yaml", ".yml", "/api-docs"))


def is_file(source: str) -> bool:
    """Whether the source is written as a path, as opposed to a module's name."""
    return source.lower().endswith(".py") or "/" in source or "\\" in source


def split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the name in it, if any."""
    source, colon, name = reference.rpartition(":")
    # A path after the colon means that it belongs to a Windows drive.
    if not colon or is_file(name) or is_document(reference):
        return reference, ""
    return source.strip(), name.strip()


def file_of(target: str) -> Path | None:
    """The absolute path of the target's file. None for a module or a URL."""
    if is_url(target):
        return None
    source, _ = split_reference(target)
    if is_document(source) or is_file(source):
        return Path(os.path.abspath(os.path.expanduser(source)))
    return None


def is_command(target: str) -> bool:
    """Whether the target is a program with arguments, and no path with spaces."""
    file = file_of(target)
    if file is not None and os.path.isfile(file):
        return False
    try:
        words = split_command(target)
    except ValueError:
        return False
    if len(words) < 2:
        return False
    return file is None or shutil.which(words[0]) is not None


def split_command(text: str) -> list[str]:
    """The words of a command, which no shell runs. Raises `ValueError`."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if os.name == "nt":
        lexer.escape = ""  # backslashes separate folders
    return list(lexer)
