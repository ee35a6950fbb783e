"""What a mount leaves out of a server, and the options that it gives to the rest.

It is all done to each `Definition`, before that gets its namespace. So the gate
enforces these options as it does a tool's own, whatever kind of server it is from.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from arbormcp._support.callables import is_async
from arbormcp._support.patterns import Pattern, split_patterns
from arbormcp._wire.listings import LISTINGS
from arbormcp._wire.messages import Schema

from .builders import PORTABLE_NAME
from .definitions import Definition, Kind, Resource, Template, Tool
from .fixed_arguments import FixedArguments, declared_arguments, spelling_in
from .options import (
    MountedToolOptions,
    aliases_of,
    confirm_of,
    flag_of,
    json_copy,
    max_tokens_of,
    once_of,
    refuse_unknown,
    require,
    scopes_of,
    tags_of,
    task_of,
    timeout_of,
    tool_annotations,
)

# How alike two names must be for one to be taken for a slip: "prge" and "purge" are,
# and "delete_issue" and "create_issue" are not.
SLIP_LIKENESS = 0.8
MAX_NAMES_SHOWN = 20


class ListedTool(NamedTuple):
    """A tool as its own server has it."""

    names: Sequence[str]  # Its name, and then its aliases.
    tags: Collection[str]
    schema: Callable[[], Schema]  # A function, since some take long to make.

    @classmethod
    def of(cls, tool: Tool) -> "ListedTool":
        return cls((tool.name, *tool.aliases), tool.tags, lambda: tool.arguments.schema)


class Mistake(NamedTuple):
    """A restriction that applies to none of a server's tools."""

    subject: Hashable  # One of `MountPolicy.subjects`.
    pattern: Pattern
    text: str
    is_certain: bool  # Or else another list of the same server may satisfy it.


class _Rule(NamedTuple):
    """One entry of `tools=`, with its options as a `Tool` holds them."""

    pattern: Pattern
    fields: dict[str, Any]
    arguments: dict[str, Any]

    def fits(self, tool: ListedTool) -> bool:
        return self.pattern.matches(tool.names, tool.tags)


class MountPolicy:
    """The options of one mount. Raises `DefinitionError` for a bad one.

    `permits` and `confirms` take a tool's own name. They are for a host's file, whose
    restrictions may name tools that are absent. `current_context` gives what a function
    among the fixed arguments is called with.
    """

    def __init__(
        self,
        current_context: Callable[[], Any],
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        scopes: Collection[str] = (),
        tools: Mapping[str, MountedToolOptions] | None = None,
        prompts: bool = True,
        resources: bool = True,
        permits: Callable[[str], bool] | None = None,
        confirms: Callable[[str], bool] | None = None,
    ) -> None:
        given = _patterns("include", () if include is None else include)
        self.inclusions = [one for one in given if not one.excludes]
        self._exclusions = _patterns("exclude", exclude)
        self._exclusions += [one for one in given if one.excludes]
        # As in MCP_TOOLS, ["-x"] means all but x. An empty list means no tool.
        self._includes_all = include is None or bool(given and not self.inclusions)
        self.scopes = scopes_of("mount", scopes)
        self._rules = _rules({} if tools is None else tools, current_context)
        self._capabilities = {
            "prompts": flag_of("mount", "prompts", prompts),
            "resources": flag_of("mount", "resources", resources),
        }
        self._permits = permits
        self._confirms = confirms

    @property
    def has_tool_options(self) -> bool:
        return bool(self._rules)

    @property
    def patterns(self) -> list[Pattern]:
        rules = [rule.pattern for rule in self._rules]
        return [*self.inclusions, *self._exclusions, *rules]

    @property
    def subjects(self) -> set[Hashable]:
        """All that has to apply to some tool."""
        found: set[Hashable] = {("exclude", one) for one in self._exclusions}
        for rule in self._rules:
            found |= {("tools", rule.pattern), ("name", rule.pattern)}
            found.update(("tools", rule.pattern, name) for name in rule.arguments)
        return found

    def admits(self, kind: Kind) -> bool:
        """False for what `prompts=False` or `resources=False` leaves out."""
        return kind not in LISTINGS or self._capabilities.get(
            LISTINGS[kind].capability, True
        )

    def keeps(self, tool: ListedTool, prefixes: Collection[str]) -> bool:
        """`prefixes` are what callers may see before its name."""
        if self._permits is not None and not self._permits(tool.names[0]):
            return False
        if self._exclusions:
            names = self.every_name(tool, prefixes)
            if any(one.matches(names, tool.tags) for one in self._exclusions):
                return False
        # Only the server's own name lets a tool in: "git*" must not fit a namespace.
        return self._includes_all or any(
            one.matches(tool.names, tool.tags) for one in self.inclusions
        )

    def apply(self, definition: Definition) -> Definition:
        """With the mount's scopes and, if it is a tool, its options."""
        if isinstance(definition, Tool):
            definition = self.with_options(definition)
        return _with_scopes(definition, self.scopes) if self.scopes else definition

    def fixed_names(self, tool: ListedTool) -> tuple[frozenset[str], frozenset[str]]:
        """The arguments that are fixed for this tool: those it takes, and the rest."""
        rules = [rule for rule in self._rules if rule.arguments and rule.fits(tool)]
        declared = declared_arguments(tool.schema()) if rules else {}
        names = frozenset(name for rule in rules for name in rule.arguments)
        taken = frozenset(name for name in names if spelling_in(declared, name))
        return taken, names - taken

    def with_options(self, tool: Tool) -> Tool:
        """The tool, still under its own name, with what `tools=` says of it."""
        listed = ListedTool.of(tool)
        fields: dict[str, Any] = {}
        arguments: dict[str, Any] = {}
        for rule in self._rules:
            if not rule.fits(listed):
                continue
            arguments |= rule.arguments
            for name, value in rule.fields.items():
                held = fields.get(name, getattr(tool, name))
                if name in ("scopes", "tags"):
                    value = held | value
                elif name == "aliases":
                    value = (*held, *value)
                fields[name] = value
        if arguments:
            fields["arguments"] = FixedArguments(tool.arguments, arguments)
        if self._confirms is not None and self._confirms(tool.name):
            fields["confirm"] = fields.get("confirm") or tool.confirm or True
        return replace(tool, **fields) if fields else tool

    def every_name(self, tool: ListedTool, prefixes: Collection[str]) -> list[str]:
        """Its own names and the one that `tools=` gives it, bare and prefixed."""
        names = list(tool.names)
        for rule in self._rules:
            if "name" in rule.fields and rule.fits(tool):
                names.append(rule.fields["name"])
        return [prefix + name for prefix in {"", *prefixes} for name in names]

    def mistakes(
        self, tools: Sequence[ListedTool], prefixes: Collection[str]
    ) -> Iterator[Mistake]:
        """What `exclude` and `tools` say, and these tools give no occasion for."""
        for pattern in self._exclusions:
            if not any(
                pattern.matches(self.every_name(tool, prefixes), tool.tags)
                for tool in tools
            ):
                yield unmatched("exclude", pattern, tools)
        for rule in self._rules:
            matched = list(filter(rule.fits, tools))
            if not matched:
                yield unmatched("tools", rule.pattern, tools)
            if name := self._taken_name(rule, tools, prefixes):
                text = (
                    f"tools[{rule.pattern.text}] gives the name {name!r}, which "
                    "another tool has. Rename or exclude that one."
                )
                yield Mistake(("name", rule.pattern), rule.pattern, text, True)
            for name in rule.arguments:
                if fault := _argument_fault(rule, name, matched):
                    subject = "tools", rule.pattern, name
                    yield Mistake(subject, rule.pattern, *fault)

    def _taken_name(
        self, rule: _Rule, tools: Sequence[ListedTool], prefixes: Collection[str]
    ) -> str | None:
        """One of the two tools would be left out, and its callers reach the other."""
        given = {rule.fields.get("name"), *rule.fields.get("aliases", ())} - {None}
        for tool in tools if given else ():
            if rule.fits(tool) or not self.keeps(tool, prefixes):
                continue
            name, *aliases = tool.names
            for other in self._rules:
                if other.fits(tool):
                    name = other.fields.get("name", name)
                    aliases += other.fields.get("aliases", ())
            for taken in given & {name, *aliases}:
                return str(taken)
        return None


def unmatched(option: str, pattern: Pattern, tools: Sequence[ListedTool]) -> Mistake:
    """The mistake of a pattern that matches none of these tools."""
    known = [tool.names[0] for tool in tools]
    if pattern.by_tag:
        known = list({tag for tool in tools for tag in tool.tags})
    advice, is_slip = _advice(pattern.glob, known)
    what = "tags" if pattern.by_tag else "tools"
    text = f"{option}= has {pattern.text!r}, which matches none of its {what}."
    return Mistake((option, pattern), pattern, f"{text} {advice}", is_slip)


def _advice(typed: str, known: Collection[str]) -> tuple[str, bool]:
    for close in get_close_matches(typed, list(known), 1, SLIP_LIKENESS):
        return f"Did you mean {close!r}?", True
    names = ", ".join(sorted(known)[:MAX_NAMES_SHOWN])
    return f"Among them are: {names}." if names else "It has none.", False


def _argument_fault(
    rule: _Rule, name: str, tools: Sequence[ListedTool]
) -> tuple[str, bool] | None:
    """Some of a pattern's tools may lack a fixed argument, but not all of them."""
    lead = f"tools[{rule.pattern.text}] fixes {name!r}"
    known: set[str] = set()
    is_taken = False
    for tool in tools:
        document = tool.schema()
        declared = declared_arguments(document)
        known.update(declared)
        if spelling := spelling_in(declared, name):
            is_taken = True
            if fault := _value_fault(
                rule.arguments[name], declared[spelling], document
            ):
                return (
                    f"{lead}, and {tool.names[0]!r} refuses the value: {fault}.",
                    True,
                )
    if is_taken:
        return None
    advice, is_slip = _advice(name, known)
    return f"{lead}, which is none of its tools' arguments. {advice}", is_slip


def _value_fault(value: Any, schema: Any, document: Schema) -> str | None:
    """Without the validator's library, a wrong value fails each call instead."""
    from arbormcp._jsonschema import validator

    if callable(value) or not validator.is_available():
        return None
    shared: Schema = {
        key: document[key] for key in ("$defs", "definitions") if key in document
    }
    try:
        check = validator.Validator({**shared, "allOf": [schema]}, is_trusted=False)
        return next((one.message for one in check.violations(value)), None)
    except validator.InvalidSchema:
        return None


def _with_scopes(definition: Definition, scopes: frozenset[str]) -> Definition:
    changes: dict[str, Any] = {"scopes": definition.scopes | scopes}
    changes["completers"] = {
        name: _with_scopes(completer, scopes)
        for name, completer in definition.completers.items()
    }
    if isinstance(definition, Template) and definition.lister is not None:
        changes["lister"] = _with_scopes(definition.lister, scopes)
    if isinstance(definition, Resource):
        changes["cache_scope"] = "private"
    if definition.kind == "route":
        changes["public"] = False
    return replace(definition, **changes)


# Reading the options


def _patterns(option: str, given: Collection[str]) -> list[Pattern]:
    if isinstance(given, str):
        given = [given]
    fix = f'{option}= takes names of tools, or patterns such as "search*"'
    require(isinstance(given, Collection), "mount", fix)
    patterns = []
    for text in given:
        require(isinstance(text, str) and split_patterns(text), "mount", fix)
        patterns += [Pattern.parse(one, signed=True) for one in split_patterns(text)]
    return patterns


def _rules(
    tools: Mapping[str, MountedToolOptions], current_context: Callable[[], Any]
) -> list[_Rule]:
    """A tool's own name beats a wider pattern, wherever it was written."""
    fix = 'tools= takes options by pattern, as in {"delete*": {"confirm": True}}'
    require(isinstance(tools, Mapping), "mount", fix)
    rules = []
    for text, options in tools.items():
        require(isinstance(options, Mapping), "mount", fix)
        owner, patterns = f"tools[{text}]", _patterns("tools", [text])
        fields = _fields(owner, options)
        arguments = _arguments(owner, options.get("arguments"), current_context)
        for pattern in patterns:
            require(not pattern.excludes, owner, "to leave a tool out, use exclude=")
            rules.append(_Rule(pattern, fields, arguments))
        if fields.keys() & {"name", "aliases"}:
            is_one = len(patterns) == 1 and _names_one(patterns[0])
            require(is_one, owner, "name= and aliases= go with the name of one tool")
    return sorted(rules, key=lambda rule: _names_one(rule.pattern))


def _names_one(pattern: Pattern) -> bool:
    return not (pattern.by_tag or set(pattern.glob) & set("*?["))


def _fields(owner: str, options: Mapping[str, Any]) -> dict[str, Any]:
    refuse_unknown(owner, options, MountedToolOptions)
    return {
        name: check(owner, options[name])
        for name, check in _CHECKS.items()
        if options.get(name) is not None
    }


def _arguments(
    owner: str, given: Any, current_context: Callable[[], Any]
) -> dict[str, Any]:
    if given is None:
        return {}
    fix = "arguments= takes values by name"
    require(isinstance(given, Mapping), owner, fix)
    arguments = {}
    for name, value in given.items():
        require(isinstance(name, str) and name, owner, fix)
        if callable(value):
            plain = f"the function for {name!r} must be a plain one, of the Context"
            require(not is_async(value), owner, plain)
            arguments[name] = partial(_of_current_caller, value, current_context)
        else:
            arguments[name] = json_copy(owner, "arguments", value, Any)
    return arguments


def _of_current_caller(
    function: Callable[[Any], Any], current_context: Callable[[], Any]
) -> Any:
    return function(current_context())


def _name_of(owner: str, name: Any) -> str:
    fits = isinstance(name, str) and PORTABLE_NAME.fullmatch(name)
    require(fits, owner, "name= takes 1 to 64 letters, digits, '_' and '-'")
    return str(name)


def _text_of(option: str, owner: str, text: Any) -> str:
    require(isinstance(text, str) and text, owner, f"{option}= takes some text")
    return str(text)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "name": _name_of,
    "aliases": aliases_of,
    "title": partial(_text_of, "title"),
    "description": partial(_text_of, "description"),
    "annotations": tool_annotations,
    "scopes": scopes_of,
    "tags": tags_of,
    "confirm": confirm_of,
    "timeout": timeout_of,
    "max_tokens": max_tokens_of,
    "task": task_of,
    "once": once_of,
}
