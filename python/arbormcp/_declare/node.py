"""What is declared on one `Server`, and what one run adds to that."""

import os
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from arbormcp._support.callables import is_async, label
from arbormcp._wire.errors import DefinitionError

from .builders import PORTABLE_NAME, list_uri
from .definitions import Binding, Definition, StaticList, Template, Tool
from .registry import Registry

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


class ServerNode:
    """A server's definitions, middleware and parts, as every floor above sees them."""

    def __init__(
        self, builders: Builders, max_tokens: int | None, tool_search: bool
    ) -> None:
        self.registry = Registry()
        self.builders = builders
        self.tool_search = tool_search
        self.max_tokens = max_tokens
        self.middleware: list[Middleware] = []
        self.listing_hooks: list[Middleware] = []  # Those that see listings too.
        # What has a lifecycle, in starting order. Mounted nodes are among them.
        self.parts: list[Attachment | ServerNode] = []
        self.children: list[tuple[ServerNode, str | None]] = []  # With each namespace.
        self.remotes: list[Attachment] = []  # One for each mounted `Remote`.
        # One entry for each run that serves this node, for as long as it does.
        self.runs: list[RunState] = []
        self.resource_watchers: list[Callable[[str], Awaitable[None]]] = []

    def add_middleware(self, hook: Middleware, *, listings: bool = False) -> None:
        if not is_async(hook):
            raise DefinitionError(
                f"{label(hook)}: write middleware as `async def hook(ctx, call_next)`."
            )
        self.middleware.append(hook)
        if listings:
            self.listing_hooks.append(hook)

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
        for child, _ in self.children:
            yield from child.family()

    def mount(self, child: "ServerNode", namespace: str | None) -> None:
        """Mirror the child's definitions here, now and as they change."""
        check_namespace(namespace)
        if self in child.family():
            raise DefinitionError("A server cannot be mounted inside itself.")
        mirrored = {
            found: mirror(found, child, namespace) for found in child.registry.all()
        }
        self.registry.add(*mirrored.values())
        # Weak, since a parent's own handlers may refer to it.
        parent_registry = weakref.ref(self.registry)

        def follow(definition: Definition, added: bool) -> None:
            registry = parent_registry()
            if registry is None:
                return
            if added:
                mirrored[definition] = mirror(definition, child, namespace)
                registry.add(mirrored[definition])
            elif definition in mirrored:
                registry.discard(mirrored.pop(definition))

        child.registry.watchers.append(follow)
        # A parent that is gone must not go on holding, or refusing, the child's tools.
        weakref.finalize(self, child.registry.watchers.remove, follow).atexit = False
        self.parts.append(child)
        self.children.append((child, namespace))


class RunState:
    """What the parts of one run have made. Two runs of one child share none of it."""

    def __init__(self) -> None:
        self.states: dict[ServerNode, Any] = {}  # What each lifespan yielded.
        self.instances: dict[Binding, Any] = {}


def check_namespace(namespace: str | None) -> None:
    if namespace is not None and not PORTABLE_NAME.fullmatch(namespace):
        raise DefinitionError(
            f"The namespace {namespace!r} may hold only letters, digits, '_' and '-'."
        )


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
        prefix = "" if namespace is None else f"{namespace}_"
        changes["aliases"] = tuple(prefix + alias for alias in definition.aliases)
    if namespace is not None and isinstance(definition, StaticList):
        name = f"{namespace}_{definition.name}"
        changes.update(name=name, uri=list_uri(name))
    elif namespace is not None and definition.kind in ("tool", "prompt", "method"):
        changes["name"] = f"{namespace}_{definition.name}"
    return replace(definition, **changes)
