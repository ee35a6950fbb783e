"""The one language in which users name tools: `search*`, `tag:admin`, `-delete_?`.

`*` stands for any text, `?` for one character, and `[abc]` for one of those. Letter
case and the amount of white space make no difference. The caller supplies the names
and tags to match, so the language serves `MCP_TOOLS`, mounts and OpenAPI alike.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

# An env file keeps quotes and a BOM, and people copy a list as JSON or from YAML.
_BRACKETED = r"""(?s)\[\s*(["'].*["'])[\s,]*\]"""
_PADDING = " \t\r\"'\ufeff\xa0"
_TAG = r"tag ?: ?"
# What people write for `-`, and what an editor makes of it.
_MINUS = ("-", "!", "\u2013", "\u2014", "\u2212")


class Pattern(NamedTuple):
    """A name or glob, or `tag:` and one."""

    text: str  # As the user wrote it, for messages.
    glob: str
    by_tag: bool
    excludes: bool

    @classmethod
    def parse(cls, text: str, *, signed: bool = False) -> "Pattern":
        """With `signed`, a `-` in front sets `excludes`. Else it is part of a name."""
        glob = _folded(text)
        excludes = signed and glob.startswith(_MINUS)
        if excludes:
            glob = glob[1:].strip()
        prefix = re.match(_TAG, glob)
        if prefix:
            glob = glob[prefix.end() :]
        return cls(text, glob, bool(prefix), excludes)

    def matches(self, names: Iterable[str], tags: Iterable[str] = ()) -> bool:
        """Whether it fits any of a tool's names or, with `tag:`, any of its tags."""
        labels = map(_folded, tags if self.by_tag else names)
        # Equality first, since a label may itself hold brackets.
        return any(one == self.glob or fnmatchcase(one, self.glob) for one in labels)

    def may_follow(self, prefix: str) -> bool:
        """Whether it could fit some name that begins with `prefix`."""
        stem, prefix = re.split(r"[*?\[]", self.glob)[0], _folded(prefix)
        is_open_ended = stem != self.glob
        return stem.startswith(prefix) or (is_open_ended and prefix.startswith(stem))


def split_patterns(text: str) -> list[str]:
    """The patterns of a setting, between commas or on lines of their own."""
    if bracketed := re.fullmatch(_BRACKETED, text.strip(_PADDING)):
        text = bracketed[1]
    parts = (part.strip(_PADDING) for part in re.split("[,\n]", text))
    return [part for part in parts if part]


def _folded(text: str) -> str:
    return " ".join(text.split()).casefold()
