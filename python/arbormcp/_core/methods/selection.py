"""The operator's choice of tools: `MCP_TOOLS` and `MCP_READ_ONLY`."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from arbormcp._declare.definitions import Definition, Template, Tool

# An env file keeps quotes and a BOM, and people copy a list as JSON or from YAML.
_BRACKETED = r"""(?s)\[\s*(["'].*["'])[\s,]*\]"""
_PADDING = " \t\r\"'\ufeff\xa0"
_TAG = r"tag\s*:\s*"
# What people write for `-`, and what an editor makes of it.
_MINUS = ("-", "!", "\u2013", "\u2014", "\u2212")


def split_patterns(text: str) -> list[str]:
    """The patterns of a setting, between commas or on lines of their own."""
    if bracketed := re.fullmatch(_BRACKETED, text.strip(_PADDING)):
        text = bracketed[1]
    parts = (part.strip(_PADDING) for part in re.split("[,\n]", text))
    return [part for part in parts if part]


class Pattern(NamedTuple):
    """A name or glob, or `tag:` and one. With `-` in front, it leaves out."""

    text: str
    glob: str
    by_tag: bool
    excludes: bool

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        glob = text.casefold()
        excludes = glob.startswith(_MINUS)
        if excludes:
            glob = glob[1:].strip()
        prefix = re.match(_TAG, glob)
        if prefix:
            glob = glob[prefix.end() :]
        return cls(text, glob, bool(prefix), excludes)

    @property
    def noun(self) -> str:
        return "tag" if self.by_tag else "tool"

    def subjects(self, definition: Definition) -> Iterable[str]:
        """What it is matched against. Names pick among tools alone."""
        if self.by_tag:
            return definition.tags
        if isinstance(definition, Tool):
            return [definition.name]
        return []

    def matches(self, definition: Definition) -> bool:
        subjects = self.subjects(definition)
        return any(fnmatchcase(subject.casefold(), self.glob) for subject in subjects)


class Selection:
    """Leaving out beats picking, whatever the order of the patterns."""

    def __init__(self, patterns: Sequence[str], *, read_only: bool) -> None:
        self._patterns = [Pattern.parse(text) for text in patterns]
        self.read_only = read_only

    def keeps(self, definition: Definition) -> bool:
        writes = isinstance(definition, Tool) and not definition.is_read_only
        if self.read_only and writes:
            return False
        if isinstance(definition, Template):
            for lookalike in definition.lookalikes:
                if not self.keeps(lookalike):
                    return False
        # A pattern picks only among what it can speak of, so `tag:x` leaves untagged
        # resources and prompts alone.
        picks = []
        for pattern in self._patterns:
            if pattern.excludes and pattern.matches(definition):
                return False
            speaks = isinstance(definition, Tool) or pattern.subjects(definition)
            if not pattern.excludes and speaks:
                picks.append(pattern.matches(definition))
        return not picks or any(picks)

    def mistake(self, definitions: Sequence[Definition]) -> str | None:
        """What to say of the first pattern that matches nothing."""
        for pattern in self._patterns:
            if not any(map(pattern.matches, definitions)):
                fault = f"MCP_TOOLS: {pattern.text!r} matches no {pattern.noun}."
                return f"{fault} {_advice(pattern, definitions)}"
        return None


def _advice(pattern: Pattern, definitions: Sequence[Definition]) -> str:
    from difflib import get_close_matches

    words = re.split(r"[\s;]+", pattern.text)
    if len(words) > 1 and any(map(Pattern.parse(words[0]).matches, definitions)):
        return "Separate patterns with commas."
    # Taken as it stands, a suggestion must not pick what was to be left out.
    sign = "-" if pattern.excludes else ""
    if any(map(pattern._replace(by_tag=True).matches, definitions)):
        return f"Did you mean {sign + 'tag:' + pattern.glob!r}?"
    known = {
        subject.casefold(): subject
        for definition in definitions
        for subject in pattern.subjects(definition)
    }
    if close := get_close_matches(pattern.glob, known, n=1):
        prefix = "tag:" if pattern.by_tag else ""
        return f"Did you mean {sign + prefix + known[close[0]]!r}?"
    names = ", ".join(sorted(known.values())[:20]) or "none"
    return f"Among the {pattern.noun}s are: {names}."
