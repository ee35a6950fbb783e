"""Finds environment variables that were probably meant to be settings."""

import os
from collections.abc import Iterator

from arbormcp._support.settings import SETTINGS, Setting, is_set
from arbormcp._wire.errors import StartupError

# Hosts and applications have MCP_ variables of their own, so only a slip counts.
_LIKENESS = 0.85
# The user chooses the rest of these names.
_FAMILIES = ("MCP_UPSTREAM_", "MCP_INPUT_")


def refuse_misspelt_restrictions() -> None:
    """Raises `StartupError`: a slip in `MCP_READ_ONLY` would let writes through."""
    for name, meant in _misspellings():
        if meant.restricts:
            raise StartupError(
                f"{_suggestion(name, meant)} Without it the server would allow more. "
                f"If {name} is for another program, set {meant.variable} as well."
            )


def misspelt_variables() -> list[str]:
    """A warning for each misspelling that `refuse_misspelt_restrictions` lets pass."""
    return [
        _suggestion(name, meant)
        for name, meant in _misspellings()
        if not meant.restricts
    ]


def _suggestion(name: str, meant: Setting) -> str:
    return f"{name} is not a setting of arbormcp. Did you mean {meant.variable}?"


def _misspellings() -> Iterator[tuple[str, Setting]]:
    """Each variable that resembles a setting which is unset, and that setting."""
    for name in sorted(name for name in os.environ if "MCP" in name.upper()):
        if name in SETTINGS or name.startswith(_FAMILIES) or not is_set(name):
            continue
        if not (typed := _stem(name)):
            continue
        from difflib import get_close_matches

        by_stem = {_stem(variable): one for variable, one in SETTINGS.items()}
        for close in get_close_matches(typed, by_stem, 1, _LIKENESS):
            if not is_set(by_stem[close].variable):
                yield name, by_stem[close]


def _stem(variable: str) -> str:
    """The letters after the prefix `MCP_` or `ARBORMCP_`. Empty without that prefix."""
    letters = "".join(filter(str.isalnum, variable.upper())).removeprefix("ARBOR")
    return letters[3:] if letters.startswith("MCP") else ""
