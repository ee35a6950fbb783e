"""The command line that starts a target in another process."""

import os
import sys
from argparse import Namespace

from .openapi_target import refuse_flags
from .options import OPENAPI_FLAGS, UsageError
from .references import is_command, is_document_url, is_url, split_command

# -P: a file in the current directory must not stand in for one of our imports.
RUN = [sys.executable, "-P", "-m", "arbormcp", "run"]


def loading_flags(options: Namespace) -> list[str]:
    """What `run` needs after the target, to load it as this command would."""
    words: list[str] = []
    if options.compat:
        words.append("--compat")
    for name in OPENAPI_FLAGS:
        for value in getattr(options, name):
            if name == "allow_references" and not is_url(value):
                value = os.path.abspath(os.path.expanduser(value))
            words.append(f"--{name.replace('_', '-')}={value}")
    if options.target_arguments:
        words += ["--", *options.target_arguments]
    return words


def is_foreign(options: Namespace) -> bool:
    """Whether the target is a URL or a command, which can only be asked."""
    if is_document_url(options.target):
        return False
    return options.is_command or is_url(options.target) or is_command(options.target)


def command_line(options: Namespace) -> list[str] | None:
    """The command that serves the target on stdio. None for a URL."""
    if not is_foreign(options):
        return [*RUN, "--transport", "stdio", options.target, *loading_flags(options)]
    refuse_flags(options)
    if options.compat:
        raise UsageError("--compat is for a file, a module or an installed command.")
    if is_url(options.target):
        if options.target_arguments:
            raise UsageError("A URL takes no arguments after --.")
        return None
    try:
        words = split_command(options.target)
    except ValueError as error:
        raise UsageError(f"The command cannot be read: {error}.") from None
    if not words or not words[0].strip():
        raise UsageError("The command is empty.")
    return [*words, *options.target_arguments]
