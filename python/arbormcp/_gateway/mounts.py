"""What `Server.mount` was told of each `Remote`, and where in the tree it stands."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from arbormcp._client.remote import Remote
from arbormcp._declare.definitions import Definition
from arbormcp._declare.node import ServerNode, check_namespace, mirror
from arbormcp._declare.options import require, scopes_of
from arbormcp._support.patterns import Pattern, split_patterns


class ToolFilter:
    """A mount's `include` and `exclude`. Raises `DefinitionError` for a bad pattern.

    `permits` is for a host's file, whose restrictions may name tools that are absent.
    """

    def __init__(
        self,
        include: Collection[str] | None,
        exclude: Collection[str],
        permits: Callable[[str], bool] | None,
    ) -> None:
        given = _patterns("include", () if include is None else include)
        self.inclusions = [one for one in given if not one.excludes]
        self.exclusions = _patterns("exclude", exclude)
        self.exclusions += [one for one in given if one.excludes]
        self._permits = permits
        # As in MCP_TOOLS, ["-x"] means all but x. An empty list means no tool.
        self._includes_all = include is None or bool(given and not self.inclusions)

    def keeps(self, names: Sequence[str]) -> bool:
        """`names` are the server's own name for a tool, and then ours."""
        if self._permits is not None and not self._permits(names[0]):
            return False
        if any(one.matches(names) for one in self.exclusions):
            return False
        # Only the server's own name lets a tool in: "git*" must not fit a namespace.
        own = names[:1]
        return self._includes_all or any(one.matches(own) for one in self.inclusions)


class Mount:
    """One `Remote` on one server. Raises `DefinitionError` for a bad option."""

    def __init__(
        self,
        remote: Remote,
        namespace: str | None,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        scopes: Collection[str] = (),
        *,
        permits: Callable[[str], bool] | None = None,
    ) -> None:
        check_namespace(namespace)
        self.remote = remote
        self.name = namespace or remote._label
        self.prefix = _prefix(namespace)
        self.scopes = scopes_of("mount", scopes)
        self.tools = ToolFilter(include, exclude, permits)
        self.is_running = False
        self.namespace = namespace
        self.child = remote
        self.may_list_late = not remote.required


Path = tuple[tuple[ServerNode, str | None], ...]
"""The mounted servers between a run's own and a mount, each with its namespace."""


class Place(NamedTuple):
    """A mount as one run sees it. A server that is mounted twice gives it two paths."""

    mount: Mount
    node: ServerNode
    paths: list[Path]

    def prefixes(self) -> list[str]:
        """What callers see before the name of one of its tools."""
        return [
            "".join(_prefix(namespace) for _, namespace in path) + self.mount.prefix
            for path in self.paths
        ]

    def with_middleware(self, definition: Definition) -> Definition:
        """A definition that has its final name, behind the servers on the way to it."""
        return replace(definition, mounts=tuple(child for child, _ in self.paths[0]))

    def as_served(self, definition: Definition) -> Iterator[Definition]:
        """A definition that is in no registry, as the outermost server has it."""
        for path in self.paths:
            served = definition
            for child, namespace in reversed(path):
                served = mirror(served, child, namespace)
            yield served


def places(root: ServerNode) -> list[Place]:
    """Every mount below `root`, once: a server's own first, in their order."""
    found: dict[Mount, Place] = {}

    def walk(node: ServerNode, path: Path) -> None:
        for mount in node.remotes:
            assert isinstance(mount, Mount)
            found.setdefault(mount, Place(mount, node, [])).paths.append(path)
        for step in node.children:
            walk(step.child, (*path, (step.child, step.namespace)))

    walk(root, ())
    return list(found.values())


def _prefix(namespace: str | None) -> str:
    return "" if namespace is None else f"{namespace}_"


def _patterns(option: str, given: Collection[str]) -> list[Pattern]:
    if isinstance(given, str):
        given = [given]
    fix = f'{option}= takes names of tools, or patterns such as "search*"'
    require(isinstance(given, Collection), "mount", fix)
    patterns = []
    for text in given:
        require(isinstance(text, str) and split_patterns(text), "mount", fix)
        patterns += [Pattern.parse(one, signed=True) for one in split_patterns(text)]
    for pattern in patterns:
        require(
            not pattern.by_tag,
            "mount",
            f"{option}= has {pattern.text!r}, but a remote server's tools have no "
            "tags. Name the tools",
        )
    return patterns
