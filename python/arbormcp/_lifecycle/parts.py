"""What a server starts and stops: lifespans, class instances and plugins."""

import inspect
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

from msgspec import Struct

from arbormcp._declare.decorators import marks
from arbormcp._declare.definitions import Binding
from arbormcp._declare.node import RunState, ServerNode
from arbormcp._log.redaction import redact
from arbormcp._schema.hints import Typed
from arbormcp._schema.signatures import can_take, signature_of
from arbormcp._support.callables import label
from arbormcp._threads.managers import entered
from arbormcp._threads.pool import Threads
from arbormcp._wire.errors import ArgumentError, DefinitionError, StartupError

from .plugin import Plugin

_HOOK_ARGUMENTS = {"setup": 2, "on_init": 1, "on_ready": 1, "on_shutdown": 0}
_MISTAKEN_HOOKS = {
    "on_start": "on_ready",
    "on_startup": "on_ready",
    "on_stop": "on_shutdown",
    "teardown": "on_shutdown",
}


class Run(Struct, frozen=True):
    """What a part is started with."""

    threads: Threads
    state: RunState


class Part(Struct, frozen=True):
    """Something that starts by entering a context manager, and stops by leaving it."""

    name: str
    life: Callable[[Run], AbstractAsyncContextManager[object]]
    cleanup_timeout: float | None = None


class Use(Struct, frozen=True):
    """A plugin, as given to a server."""

    name: str
    plugin: Plugin
    config: Any
    node: ServerNode

    def checked_config(self) -> Any:
        """The config as the plugin's `schema`. Raises StartupError."""
        schema, config = self.plugin.schema, self.config
        if config is None:
            config = {}
        if schema is None or type(config) is schema:
            return config
        try:
            return Typed(schema, f"The schema of plugin {self.name!r}").convert(config)
        except (ArgumentError, DefinitionError) as error:
            raise StartupError(
                f"Plugin {self.name!r} has a bad config. {error}"
            ) from None
        except Exception as error:  # The schema's own code.
            raise StartupError(
                f"Plugin {self.name!r} failed to read its config: {redact(error)}"
            ) from error


def use(node: ServerNode, plugin: Plugin, config: Any) -> Use:
    """Check a plugin that is being added to `node`. Raises DefinitionError."""
    if not isinstance(plugin, Plugin):
        raise DefinitionError(
            f"{label(plugin)}: use() takes an instance of a Plugin subclass."
        )
    name = plugin.name or type(plugin).__name__
    if any(isinstance(part, Use) and part.name == name for part in node.parts):
        raise DefinitionError(
            f"Two plugins are named {name!r}. Give one another `name`."
        )
    for hook, count in _HOOK_ARGUMENTS.items():
        if not can_take(getattr(plugin, hook), count):
            parameters = ", ".join(("self", "ctx", "config")[: count + 1])
            raise DefinitionError(
                f"Plugin {name!r}: write the hook as {hook}({parameters})."
            )
    _warn_of_unused(name, type(plugin))
    return Use(name, plugin, config, node)


def _warn_of_unused(name: str, cls: type[Plugin]) -> None:
    def defines(hook: str) -> bool:
        return getattr(cls, hook, None) is not getattr(Plugin, hook, None)

    for mistaken, hook in _MISTAKEN_HOOKS.items():
        if defines(mistaken) and not defines(hook):
            warnings.warn(
                f"Plugin {name!r}: {mistaken} is not a hook. Did you mean {hook}?",
                stacklevel=4,
            )
    if not defines("on_init") and any(
        marks(one) for base in cls.__mro__ for one in vars(base).values()
    ):
        warnings.warn(
            f"Plugin {name!r}: to serve its methods, call ctx.add(self) in on_init.",
            stacklevel=4,
        )


def lifespan_part(
    node: ServerNode, lifespan: Callable[..., Any], server: object
) -> Part:
    """A user's lifespan, whose value becomes `ctx.state`."""
    if not callable(lifespan):
        raise DefinitionError(
            "lifespan= takes a function that returns a context manager, not yet called."
        )
    arguments = (server,) if signature_of(lifespan).parameters else ()
    if inspect.isasyncgenfunction(lifespan):
        lifespan = asynccontextmanager(lifespan)
    elif inspect.isgeneratorfunction(lifespan):
        lifespan = contextmanager(lifespan)

    @asynccontextmanager
    async def life(run: Run) -> AsyncIterator[None]:
        # Calling a decorated generator runs none of it, so that needs no thread.
        if inspect.isasyncgenfunction(inspect.unwrap(lifespan)):
            manager = lifespan(*arguments)
        else:
            manager = await run.threads.call(lifespan, *arguments)
        try:
            async with entered(run.threads, manager) as run.state.states[node]:
                yield
        finally:
            run.state.states.pop(node, None)

    return Part("The lifespan", life)


def instance_part(cls: type, binding: Binding) -> Part:
    """The one instance of a class that serves a whole run."""

    @asynccontextmanager
    async def life(run: Run) -> AsyncIterator[None]:
        instance = await run.threads.call(binding.resolve)
        if instance is None:
            raise DefinitionError("Its resolver returned None. Return an instance.")
        async with entered(run.threads, instance):
            run.state.instances[binding] = instance
            try:
                yield
            finally:
                del run.state.instances[binding]

    return Part(f"The service {cls.__qualname__}", life)


def in_starting_order(node: ServerNode) -> list[Part | Use]:
    """A mounted server's parts stand where it was first mounted."""
    return list({id(part): part for part in _walk(node)}.values())


def _walk(node: ServerNode) -> Iterator[Part | Use]:
    for part in node.parts:
        if isinstance(part, ServerNode):
            yield from _walk(part)
        else:
            assert isinstance(part, Part | Use)
            yield part
