"""What the commands that ask a server share: arguments, connection and content."""

from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import TypeVar

from arbormcp._client.messages import Json

from .launching import command_line
from .options import UsageError
from .session import Session, with_session
from .terminal import harmless

T = TypeVar("T")


def ask(options: Namespace, work: Callable[[Session], Awaitable[T]]) -> T:
    """Connect to the target, do the work and disconnect. Raises `Error`."""
    options.command_line = command_line(options)
    return with_session(options, work)


def named_texts(pairs: list[str]) -> dict[str, str]:
    """The arguments that were typed as name=value. Raises `UsageError`."""
    texts: dict[str, str] = {}
    for position, pair in enumerate(pairs, 1):
        name, equals, text = pair.partition("=")
        name = name.strip()
        if not (equals and name):
            raise UsageError(
                f"Write argument {position} as name=value, in quotes if it has spaces."
            )
        if name in texts:
            raise UsageError(
                f"{name} is given twice. For a list, write '{name}=[1, 2]'."
            )
        try:
            pair.encode()
        except UnicodeEncodeError:
            raise UsageError(
                f"Argument {position} is not valid text in this terminal's encoding."
            ) from None
        texts[name] = text
    return texts


def readable(block: Json, hint: str = "--json shows it in full") -> str:
    """A block of content as text that is safe to print. Binary data is described."""
    inner = block.get("resource", block)
    if "text" in inner:
        return harmless(str(inner["text"]))
    details = block["type"], inner.get("mimeType"), inner.get("uri")
    return harmless(f"[{' '.join(filter(None, details))}; {hint}]")
