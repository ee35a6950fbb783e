"""The command line that starts a target in another process."""

import sys
from argparse import Namespace

from .options import UsageError
from .references import is_command, is_url, split_command

# -P: a file in the current directory must not stand in for one of our imports.
RUN = [sys.executable, "-P", "-m", "arbormcp", "run"]


def loading_flags(options: Namespace) -> list[str]:
    """What `run` needs after the target, to load it as this command would."""
    words: list[str] = []
    if options.target_arguments:
        words += ["--", *options.target_arguments]
    return words


def is_foreign(options: Namespace) -> bool:
    """Whether the target is a URL or a command, which can only be asked."""
    return options.is_command or is_url(options.target) or is_command(options.target)


def command_line(options: Namespace) -> list[str] | None:
    """The command that serves the target on stdio. None for a URL."""
    if not is_foreign(options):
        return [*RUN, "--transport", "stdio", options.target, *loading_flags(options)]
    if is_url(options.target):
        if options.target_arguments:
            raise UsageError("A URL takes no arguments after --.")
        return None
    try:
        words = split_command(options.target)
    except ValueError as error:
        raise UsageError(f"The command cannot be read: {error}.") from None
    if not words:
        raise UsageError("The command is empty.")
    return [*words, *options.target_arguments]
