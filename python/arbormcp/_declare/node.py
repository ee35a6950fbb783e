"""Everything that one `Server` holds, as the engine and the runtime both see it."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from msgspec.structs import replace

from arbormcp._support.callables import is_async, label
from arbormcp._wire.errors import DefinitionError

from .builders import PORTABLE_NAME, list_uri
from .definitions import Definition, Resource, StaticList
from .registry import Registry

Middleware = Callable[[Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]


class ServerNode:
    def __init__(self) -> None:
        self.registry = Registry()
        self.middleware: list[Middleware] = []
        self.state: Any = None
        self.parts: list[
            Any
        ] = []  # what has a lifecycle, in starting order: members, and mounted nodes
        self.on_resource_updated: Callable[[str], Awaitable[None]] | None = (
            None  # set while running
        )

    def add_middleware(self, hook: Middleware) -> None:
        if not is_async(hook):
            raise DefinitionError(
                f"{label(hook)}: write middleware as `async def hook(ctx, call_next)`."
            )
        self.middleware.append(hook)

    async def resource_updated(self, uri: str) -> None:
        if self.on_resource_updated is not None:
            await self.on_resource_updated(uri)

    def family(self) -> Iterator["ServerNode"]:
        """This node and every one mounted below it."""
        yield self
        for part in self.parts:
            if isinstance(part, ServerNode):
                yield from part.family()

    def mount(self, child: "ServerNode", namespace: str | None) -> None:
        """Mirror the child's definitions here, now and as they change."""
        if namespace is not None and not PORTABLE_NAME.fullmatch(namespace):
            raise DefinitionError(
                f"The namespace {namespace!r} may hold only letters, digits, '_' and '-'."
            )
        if self in child.family():
            raise DefinitionError("A server cannot be mounted inside itself.")
        mirrored = {
            found: _mirror(found, child, namespace) for found in child.registry.all()
        }
        self.registry.add(*mirrored.values())

        def follow(definition: Definition, added: bool) -> None:
            if added:
                mirrored[definition] = _mirror(definition, child, namespace)
                self.registry.add(mirrored[definition])
            elif definition in mirrored:
                self.registry.discard(mirrored.pop(definition))

        child.registry.watchers.append(follow)
        self.parts.append(child)


def _mirror(
    definition: Definition, child: ServerNode, namespace: str | None
) -> Definition:
    """A resource keeps its URI, so that links in the child's results stay true."""
    changes: dict[str, Any] = {"mounts": (child, *definition.mounts)}
    changes["completers"] = {
        name: _mirror(one, child, namespace)
        for name, one in definition.completers.items()
    }
    if namespace is not None and isinstance(definition, StaticList):
        name = f"{namespace}_{definition.name}"
        changes.update(name=name, uri=list_uri(name))
    elif namespace is not None and not isinstance(definition, Resource):
        changes["name"] = f"{namespace}_{definition.name}"
    return replace(definition, **changes)
