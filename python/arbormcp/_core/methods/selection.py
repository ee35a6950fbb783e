"""The operator's choice of tools: `MCP_TOOLS` and `MCP_READ_ONLY`."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from arbormcp._declare.definitions import Definition, Tool


class Pattern(NamedTuple):
    """A name or glob, or `tag:` and one. With `-` in front, it leaves out."""

    text: str
    glob: str
    by_tag: bool
    excludes: bool

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        glob = text.casefold().removeprefix("-").strip()
        by_tag = glob.startswith("tag:")
        glob = glob.removeprefix("tag:").strip()
        return cls(text, glob, by_tag, text.startswith("-"))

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
        if self.read_only and isinstance(definition, Tool):
            hints = definition.annotations
            if hints is None or not hints.read_only_hint:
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
        from difflib import get_close_matches

        for pattern in self._patterns:
            if any(map(pattern.matches, definitions)):
                continue
            known = {
                subject.casefold(): subject
                for definition in definitions
                for subject in pattern.subjects(definition)
            }
            noun, prefix = ("tag", "tag:") if pattern.by_tag else ("tool", "")
            message = f"MCP_TOOLS: {pattern.text!r} matches no {noun}."
            if close := get_close_matches(pattern.glob, known, n=1):
                return f"{message} Did you mean {prefix + known[close[0]]!r}?"
            if not pattern.by_tag and any(pattern.glob in d.tags for d in definitions):
                return f"{message} Did you mean {'tag:' + pattern.glob!r}?"
            if " " in pattern.glob:
                return f"{message} Separate patterns with commas."
            names = ", ".join(sorted(known.values())[:20]) or "none"
            return f"{message} Among the {noun}s are: {names}."
        return None
