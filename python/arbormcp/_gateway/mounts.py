"""What `Server.mount` was told of each `Remote`, and where in the tree it stands."""

from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple
from weakref import WeakKeyDictionary

from arbormcp._client.remote import Remote
from arbormcp._declare.node import ServerNode, check_namespace
from arbormcp._declare.options import require, scopes_of


class Mount:
    """One `Remote` on one server. Raises `DefinitionError` for a bad option."""

    def __init__(
        self,
        remote: Remote,
        namespace: str | None,
        include: Collection[str] | None,
        exclude: Collection[str],
        scopes: Collection[str],
        permits: Callable[[str], bool] | None = None,
    ) -> None:
        check_namespace(namespace)
        self.remote = remote
        self.name = namespace or remote._label
        self.prefix = ""
        if namespace is not None:
            self.prefix = f"{namespace}_"
        self.scopes = scopes_of("mount", scopes)
        self.is_running = False
        # A host's file may name tools that the server lacks, so these are no patterns.
        self._permits = permits
        self._include = None
        if include is not None:
            self._include = _patterns("include", include)
        self._exclude = _patterns("exclude", exclude)

    def keeps(self, tool: str) -> bool:
        """Whether to serve the tool that the remote calls `tool`."""
        if self._permits is not None and not self._permits(tool):
            return False
        if any(_matches(tool, pattern) for pattern in self._exclude):
            return False
        if self._include is None:
            return True
        return any(_matches(tool, pattern) for pattern in self._include)

    def unused_patterns(self, tools: Collection[str]) -> Iterator[str]:
        for pattern in (*(self._include or ()), *self._exclude):
            if not any(_matches(tool, pattern) for tool in tools):
                yield pattern


class Place(NamedTuple):
    """A mount as one run sees it. `path` leads from the run's server to `node`."""

    mount: Mount
    node: ServerNode
    path: tuple[ServerNode, ...]


_mounts: WeakKeyDictionary[ServerNode, list[Mount]] = WeakKeyDictionary()


def record(node: ServerNode, mount: Mount) -> None:
    _mounts.setdefault(node, []).append(mount)


def places(root: ServerNode) -> list[Place]:
    """Every mount below `root`, once: a server's own first, in their order."""
    found: dict[Mount, Place] = {}

    def walk(node: ServerNode, path: tuple[ServerNode, ...]) -> None:
        for mount in _mounts.get(node, ()):
            found.setdefault(mount, Place(mount, node, path))
        for part in node.parts:
            if isinstance(part, ServerNode):
                walk(part, (*path, part))

    walk(root, ())
    return list(found.values())


def _patterns(option: str, given: Collection[str]) -> tuple[str, ...]:
    if isinstance(given, str):
        given = [given]
    fix = f'{option}= takes names of tools, or patterns such as "search*"'
    require(isinstance(given, Collection), "mount", fix)
    for pattern in given:
        require(isinstance(pattern, str) and pattern.strip(), "mount", fix)
    return tuple(pattern.strip() for pattern in given)


def _matches(tool: str, pattern: str) -> bool:
    return fnmatchcase(tool.casefold(), pattern.casefold())
