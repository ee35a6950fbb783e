"""What is declared on one `Server`, and what one run adds to that."""

import os
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, cast

from msgspec.structs import replace

from arbormcp._support.callables import is_async, label
from arbormcp._wire.errors import DefinitionError

from .builders import PORTABLE_NAME, list_uri
from .definitions import Binding, Definition, Kind, StaticList, Template, Tool
from .options import flag_of
from .registry import Registry

# The longest that a server which has been unmounted is kept for its open calls.
DRAIN_SECONDS = 3600.0

CallNext = Callable[[], Awaitable[Any]]
"""What middleware awaits to go on. It gives the handler's value, or raises."""

Middleware = Callable[[Any, CallNext], Awaitable[Any]]


class Builders(Protocol):
    """How a server or a plugin reaches the extensions, which lie on a higher floor."""

    def page(
        self, uri: str, page: str | os.PathLike[str], options: Mapping[str, Any]
    ) -> Definition:
        """The resource that holds an app's page."""

    def skills(
        self, directory: str | os.PathLike[str], scopes: Collection[str]
    ) -> Sequence[Definition]:
        """A resource for each file of each skill."""


class Attachment(Protocol):
    """What a higher floor keeps on a node. Only that floor looks inside it."""

    @property
    def name(self) -> str:
        """What messages call it."""


class RemoteMount(Attachment, Protocol):
    """What this floor knows of a mounted `Remote`."""

    namespace: str | None

    @property
    def child(self) -> object:
        """The `Remote`."""

    @property
    def may_list_late(self) -> bool:
        """Whether its tools may arrive after the start."""


class ServerNode:
    """A server's definitions, middleware and parts, as every floor above sees them."""

    def __init__(
        self, file_builders: Builders, max_tokens: int | None, tool_search: bool
    ) -> None:
        self.registry = Registry()
        self.file_builders = file_builders
        self.tool_search = tool_search
        self.max_tokens = max_tokens
        self.middleware: list[Middleware] = []
        self.audit_hooks: list[Callable[[Any], object]] = []
        self.readiness_checks: list[Callable[..., object]] = []
        self.listing_hooks: list[Middleware] = []  # Those that see listings too.
        # What has a lifecycle, in starting order. Mounted nodes are among them.
        self.parts: list[Attachment | ServerNode] = []
        self.children: list[ChildMount] = []
        self.remotes: list[RemoteMount] = []
        self.starting: list[ChildMount] = []  # Mounted in a run, and yet to join it.
        self.unmountable: dict[str, str] = {}  # A config file's servers, each with why.
        # One entry for each run that serves this node, for as long as it does.
        self.runs: list[RunState] = []
        self.resource_watchers: list[Callable[[str], Awaitable[None]]] = []

    def add_middleware(self, hook: Middleware, *, listings: bool = False) -> None:
        if not is_async(hook):
            raise DefinitionError(
                f"{label(hook)}: write middleware as `async def hook(ctx, call_next)`."
            )
        if flag_of(label(hook), "listings", listings):
            self.listing_hooks.append(hook)
        self.middleware.append(hook)

    def remove_middleware(self, hook: Middleware) -> None:
        self.middleware.remove(hook)
        if hook in self.listing_hooks:
            self.listing_hooks.remove(hook)

    async def resource_updated(self, uri: str) -> None:
        for watcher in tuple(self.resource_watchers):
            await watcher(uri)

    def family(self) -> Iterator["ServerNode"]:
        """This node and every one mounted below it."""
        yield self
        for mount in self.children:
            yield from mount.child.family()

    def mount(self, mount: "AnyMount") -> None:
        """Raises DefinitionError for a name that is taken, and changes nothing then."""
        if not isinstance(mount, ChildMount):
            return self.remotes.append(mount)
        if self in mount.child.family():
            raise DefinitionError("A server cannot be mounted inside itself.")
        mount.attach(self)
        self.parts.append(mount.child)
        self.children.append(mount)

    def unmount(self, mount: "AnyMount") -> None:
        if not isinstance(mount, ChildMount):
            return self.remotes.remove(mount)
        mount.detach()
        self.parts.remove(mount.child)
        self.children.remove(mount)

    def replace_mounts(
        self,
        old: Sequence["AnyMount"],
        new: Sequence["AnyMount"],
        check: Callable[[], None] | None = None,
    ) -> None:
        """All of it or, raising DefinitionError or what `check` does at the end, none.

        The new ones stand where the first old one stood, since order settles a clash.
        """
        remotes = list(self.remotes)
        with ExitStack() as undo:
            undo.callback(setattr, self, "remotes", remotes)
            for mount in old:
                self.unmount(mount)
                undo.callback(self.mount, mount)
            for mount in new:
                self.mount(mount)
                undo.callback(self.unmount, mount)
            if check is not None:
                check()
            undo.pop_all()
        self.remotes = remotes_after(remotes, old, new)

    def check_mounts(self, *, has_started: bool) -> None:
        """`ChildMount.check`, for every mount below this node, the innermost first."""
        for mount in self.children:
            mount.child.check_mounts(has_started=has_started)
            mount.check(has_started=has_started)


def mounted_nodes(definition: Definition) -> tuple[ServerNode, ...]:
    """The mounted servers that a definition came through, outermost first."""
    return cast("tuple[ServerNode, ...]", definition.mounts)


class ChildMount:
    """One `Server` in another, which mirrors its definitions, now and as they change.

    This one passes on all of them. `RestrictedMount` has a mount's options.
    """

    scopes: frozenset[str] = frozenset()  # What callers need for anything of it.

    def __init__(self, node: ServerNode, name: str, namespace: str | None) -> None:
        check_namespace(namespace)
        self.child = node
        self.name = namespace or name
        self.namespace = namespace
        self._mirrored: dict[Definition, Definition] = {}
        self._registry: Callable[[], Registry | None] = lambda: None  # The parent's.
        self._stop_following: Callable[[], object] = lambda: None

    @property
    def fault(self) -> str | None:
        """Why some of its tools are withheld."""
        return None

    def count_tools(self) -> int:
        return sum(found.kind == "tool" for found in tuple(self._mirrored))

    def admits(self, kind: Kind) -> bool:
        """Whether definitions of this kind are passed on."""
        return True

    def served(self, definition: Definition) -> Definition | None:
        """A definition of the child's as the parent has it, if it has it."""
        return mirror(definition, self.child, self.namespace)

    def check(self, *, has_started: bool) -> None:
        """Raise DefinitionError for an option that fits none of the child's tools.

        `has_started` says that the child's required remote servers are being served.
        """

    def attach(self, parent: ServerNode) -> None:
        self._mirror_all(parent.registry)
        # Weak, since a parent's own handlers may refer to it.
        self._registry = weakref.ref(parent.registry)
        watchers = self.child.registry.watchers
        watchers.append(self._follow)
        # A parent that is gone must not go on holding, or refusing, the child's tools.
        finalizer = weakref.finalize(parent, watchers.remove, self._follow)
        finalizer.atexit = False
        self._stop_following = finalizer

    def detach(self) -> None:
        self._stop_following()
        if registry := self._registry():
            registry.discard(*self._mirrored.values())
        self._mirrored, self._registry = {}, lambda: None

    def _mirror_all(self, registry: Registry) -> None:
        """Add those that it has not yet added. All of them or, on a conflict, none."""
        missing = {
            found: served
            for found in self.child.registry.all()
            if found not in self._mirrored and (served := self.served(found))
        }
        registry.add(*missing.values())
        self._mirrored |= missing

    def _follow(self, definition: Definition, added: bool) -> None:
        registry = self._registry()
        if registry is None:
            return
        if not added:
            if definition in self._mirrored:
                registry.discard(self._mirrored.pop(definition))
        elif (served := self.served(definition)) and definition not in self._mirrored:
            self._mirrored[definition] = served
            registry.add(served)


AnyMount = ChildMount | RemoteMount


def remotes_after(
    remotes: Sequence[RemoteMount], old: Sequence[AnyMount], new: Sequence[AnyMount]
) -> list[RemoteMount]:
    """A node's `remotes` as they are after `replace_mounts`."""
    kept = [mount for mount in remotes if mount not in old]
    at = next((i for i, mount in enumerate(remotes) if mount in old), len(kept))
    added = [mount for mount in new if not isinstance(mount, ChildMount)]
    return [*kept[:at], *added, *kept[at:]]


class RunState:
    """What the parts of one run have made. Two runs of one child share none of it."""

    def __init__(self) -> None:
        self.states: dict[ServerNode, Any] = {}  # What each lifespan yielded.
        self.instances: dict[Binding, Any] = {}
        self.nodes: set[ServerNode] = set()  # Those that have it among their `runs`.
        self.launcher: Any = None  # Only `_server` looks inside it.

    def add(self, node: ServerNode) -> None:
        if node not in self.nodes:
            self.nodes.add(node)
            node.runs.append(self)

    def remove(self, node: ServerNode) -> None:
        self.nodes.remove(node)
        node.runs.remove(self)


def check_namespace(namespace: str | None) -> None:
    if namespace is not None and not PORTABLE_NAME.fullmatch(namespace):
        raise DefinitionError(
            f"The namespace {namespace!r} may hold only letters, digits, '_' and '-'."
        )


def prefix_of(namespace: str | None) -> str:
    """What goes before the names of a mount's tools and prompts."""
    return "" if namespace is None else f"{namespace}_"


def mirror(
    definition: Definition, child: ServerNode, namespace: str | None
) -> Definition:
    """A child's definition as its parent serves it.

    URIs and paths are kept, so that links in the child's results stay true.
    """
    changes: dict[str, Any] = {"mounts": (child, *definition.mounts)}
    changes["completers"] = {
        name: mirror(completer, child, namespace)
        for name, completer in definition.completers.items()
    }
    if isinstance(definition, Template) and definition.lister is not None:
        changes["lister"] = mirror(definition.lister, child, None)
    if isinstance(definition, Tool):
        changes["max_tokens"] = definition.max_tokens or child.max_tokens
        prefix = prefix_of(namespace)
        changes["aliases"] = tuple(prefix + alias for alias in definition.aliases)
    if namespace is not None and isinstance(definition, StaticList):
        name = f"{namespace}_{definition.name}"
        changes.update(name=name, uri=list_uri(name))
    elif namespace is not None and definition.kind in ("tool", "prompt", "method"):
        changes["name"] = f"{namespace}_{definition.name}"
    return replace(definition, **changes)
