"""Builds a run's engine from the server's arguments and the environment."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

from arbormcp._core.call.call import Options
from arbormcp._core.call.used_states import UsedStates
from arbormcp._core.engine.engine import Engine
from arbormcp._declare.node import ServerNode
from arbormcp._log.logger import get_logger
from arbormcp._store.shared import shared_store, stored_state_keys
from arbormcp._store.store import LocalStore, MissingStore, Store
from arbormcp._support.settings import Limits, setting
from arbormcp._support.signing import random_id
from arbormcp._support.spelling import refuse_misspelt_restrictions
from arbormcp._threads.pool import Threads
from arbormcp._wire.errors import DefinitionError, StartupError

from . import extensions

if TYPE_CHECKING:
    from arbormcp._core.methods.selection import Selection

log = get_logger("arbormcp")


class Blueprint(Struct, kw_only=True, eq=False):
    """What a `Server` was given. None leaves a setting to the environment."""

    options: Options
    node: ServerNode
    limits: Limits | None
    threads: int
    state_key: str | Sequence[str] | None
    store_url: str | None
    telemetry: bool | None
    is_serverless: bool = False
    used_states: UsedStates = field(default_factory=UsedStates)

    __repr__ = object.__repr__  # It holds secrets.

    def given_keys(self) -> tuple[str, ...] | None:
        """The state keys that outlast the process: the operator's, or the store's."""
        keys: tuple[str, ...] | None = setting("MCP_STATE_KEY", self.state_key)
        if keys is None and (url := self.given_store()) is not None:
            return stored_state_keys(url)
        return keys

    def given_store(self) -> str | None:
        """The URL of the store that all workers share."""
        url: str | None = setting("MCP_STORE_URL", self.store_url)
        return url

    def build(self, workers: int = 1, fallback_key: str | None = None) -> Engine:
        """Reads the settings, and starts nothing. Raises StartupError."""
        refuse_misspelt_restrictions()
        limits = self.limits or Limits()
        engine = Engine(
            self._options(workers),
            self.node,
            limits,
            Threads(self.threads),
            self._store(workers, limits),
            self.given_keys() or (fallback_key or random_id(32),),
            self.used_states,
            _selection(),
            extensions,
        )
        # First, so that what keeps the records starts before the others and stops last.
        _observe(engine, telemetry=setting("MCP_TELEMETRY", self.telemetry))
        engine.install(*extensions.for_server(engine))
        return engine

    def _options(self, workers: int) -> Options:
        confirm = setting("MCP_CONFIRM")
        max_tokens = setting("MCP_MAX_RESULT_TOKENS", self.node.max_tokens)
        return replace(
            self.options,
            confirm_destructive=confirm == "destructive",
            max_tokens=max_tokens,
            has_fallback=setting("MCP_APPROVAL_PAGE"),
            is_serverless=self.is_serverless,
            workers=workers,
        )

    def _store(self, workers: int, limits: Limits) -> Store:
        url = self.given_store()
        if url is not None:
            return shared_store(url, self.options.name)
        if workers == 1 and not self.is_serverless:
            return LocalStore()
        if limits.calls_per_minute is not None:
            raise StartupError(
                "With several workers, or on AWS Lambda, MCP_CALLS_PER_MINUTE needs "
                "MCP_STORE_URL."
            )
        return MissingStore()


def _observe(engine: Engine, *, telemetry: bool) -> None:
    """Put a recorder on the path of a call, if anything would read its records."""
    variables = "MCP_AUDIT_LOG", "MCP_AUDIT_ARGUMENTS", "MCP_METRICS", "MCP_TRACE"
    has_hooks = any(node.audit_hooks for node in engine.node.family())
    if not (telemetry or has_hooks or any(map(setting, variables))):
        return
    from arbormcp._observe.recorder import Recorder

    recorder = Recorder(engine, engine.methods, telemetry=telemetry)
    engine.services.observer = recorder
    engine.watch_calls(recorder)
    engine.install(*recorder.extensions())
    for method in extensions.METHODS:  # A record names only a method that is known.
        engine.install_for_method(method)


def check_definitions(engine: Engine) -> None:
    """What can be known only when every plugin has registered. Raises StartupError."""
    registry, catalog = engine.registry, engine.catalog
    engine.is_declaring = False
    try:
        for definition in registry.all():
            engine.accept(definition)
        engine.node.check_mounts(has_started=True)
    except DefinitionError as error:
        raise StartupError(str(error)) from None
    if catalog.selection is not None:
        catalog.selection.check_start(registry.all(), catalog.may_bring)
    if registry.tools and not any(map(catalog.selects, registry.tools.values())):
        log.warning(
            "MCP_TOOLS and MCP_READ_ONLY leave no tool. A tool is read-only if it has "
            "annotations=ToolAnnotations.READ_ONLY"
        )


def _selection() -> "Selection | None":
    text = setting("MCP_TOOLS") or ""
    read_only = setting("MCP_READ_ONLY")
    if not (text or read_only):
        return None
    from arbormcp._core.methods.selection import Selection
    from arbormcp._support.patterns import split_patterns

    return Selection(split_patterns(text), read_only=read_only)
