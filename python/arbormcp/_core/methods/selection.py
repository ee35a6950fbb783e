"""The operator's choice of tools: `MCP_TOOLS` and `MCP_READ_ONLY`."""

import re
from collections.abc import Callable, Iterable, Sequence

from arbormcp._declare.definitions import Definition, Template, Tool
from arbormcp._declare.registry import Registry
from arbormcp._log.logger import get_logger
from arbormcp._support.patterns import Pattern
from arbormcp._wire.errors import StartupError

MayArrive = Callable[[Pattern], bool]

log = get_logger("arbormcp")


class Selection:
    """Leaving out beats picking, whatever the order of the patterns.

    A pattern that matches nothing is a typo, and stops the start. If its tool may yet
    arrive, the verdict waits. An exclusion that then proves wrong withholds every
    tool, since any of them may be the one that was meant.
    """

    def __init__(self, patterns: Sequence[str], *, read_only: bool) -> None:
        self._patterns = [Pattern.parse(text, signed=True) for text in patterns]
        self.read_only = read_only
        self.unmatched: list[Pattern] = []
        self._mistaken: list[Pattern] = []  # Those whose tool will not arrive.

    def keeps(self, definition: Definition) -> bool:
        if isinstance(definition, Tool) and any(p.excludes for p in self._mistaken):
            return False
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
            if pattern.excludes and _matches(pattern, definition):
                return False
            speaks = isinstance(definition, Tool) or _labels(pattern, definition)
            if not pattern.excludes and speaks:
                picks.append(_matches(pattern, definition))
        return not picks or any(picks)

    def excludes(self, definition: Definition) -> bool:
        """Whether a pattern leaves it out, as opposed to none picking it."""
        return any(one.excludes and _matches(one, definition) for one in self._patterns)

    def check_start(
        self, definitions: Sequence[Definition], may_arrive: MayArrive
    ) -> None:
        """Raises StartupError for a pattern that matches nothing, and never will."""
        self.unmatched = [
            one for one in self._patterns if not _matches_any(one, definitions)
        ]
        self._mistaken = []
        for pattern in self.unmatched:
            if not may_arrive(pattern):
                raise StartupError(_mistake(pattern, definitions))

    def check_change(
        self,
        before: Sequence[Definition],
        after: Sequence[Definition],
        may_arrive: MayArrive,
    ) -> list[Pattern]:
        """As `check_start`, for what a change would undo. Gives those that must wait.

        A pattern that was wrong already does not stand in the way of other changes.
        """
        lost = [
            one
            for one in self._patterns
            if not _matches_any(one, after)
            and (_matches_any(one, before) or one in self.unmatched)
            and one not in self._mistaken
        ]
        for pattern in lost:
            if not may_arrive(pattern):
                raise StartupError(_mistake(pattern, after))
        return [one for one in lost if one not in self.unmatched]

    def note_arrival(self, definition: Definition) -> bool:
        """Whether it is the first to match some pattern."""
        matched = [one for one in self.unmatched if _matches(one, definition)]
        self.unmatched = [one for one in self.unmatched if one not in matched]
        self._mistaken = [one for one in self._mistaken if one not in matched]
        return bool(matched)

    def find_mistakes(self, registry: Registry, may_arrive: MayArrive) -> bool:
        """Whether a pattern's tool has just turned out not to exist."""
        found = [
            pattern
            for pattern in self.unmatched
            if pattern not in self._mistaken and not may_arrive(pattern)
        ]
        for pattern in found:
            outcome = (
                " No tool is served until it matches one." if pattern.excludes else ""
            )
            log.error("%s%s", _mistake(pattern, registry.all()), outcome)
        self._mistaken = self._mistaken + found
        return bool(found)


def _mistake(pattern: Pattern, definitions: Sequence[Definition]) -> str:
    fault = f"MCP_TOOLS: {pattern.text!r} matches no {_noun(pattern)}."
    return f"{fault} {_advice(pattern, definitions)}"


def _labels(pattern: Pattern, definition: Definition) -> Iterable[str]:
    """What a pattern is matched against. Names pick among tools alone."""
    if pattern.by_tag:
        return definition.tags
    if isinstance(definition, Tool):
        return [definition.name, *definition.aliases]
    return []


def _matches(pattern: Pattern, definition: Definition) -> bool:
    return pattern.matches(_labels(pattern, definition), definition.tags)


def _matches_any(pattern: Pattern, definitions: Sequence[Definition]) -> bool:
    return any(_matches(pattern, definition) for definition in definitions)


def _noun(pattern: Pattern) -> str:
    return "tag" if pattern.by_tag else "tool"


def _advice(pattern: Pattern, definitions: Sequence[Definition]) -> str:
    from difflib import get_close_matches

    words = re.split(r"[\s;]+", pattern.text)
    if len(words) > 1 and _matches_any(
        Pattern.parse(words[0], signed=True), definitions
    ):
        return "Separate patterns with commas."
    # Taken as it stands, a suggestion must not pick what was to be left out.
    sign = "-" if pattern.excludes else ""
    if _matches_any(pattern._replace(by_tag=True), definitions):
        return f"Did you mean {sign + 'tag:' + pattern.glob!r}?"
    known = {
        subject.casefold(): subject
        for definition in definitions
        for subject in _labels(pattern, definition)
    }
    if close := get_close_matches(pattern.glob, known, n=1):
        prefix = "tag:" if pattern.by_tag else ""
        return f"Did you mean {sign + prefix + known[close[0]]!r}?"
    names = ", ".join(sorted(known.values())[:20]) or "none"
    return f"Among the {_noun(pattern)}s are: {names}."
