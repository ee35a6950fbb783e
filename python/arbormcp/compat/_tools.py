"""A ported tool."""

import re
from collections.abc import Collection
from contextvars import copy_context
from functools import cached_property
from typing import Any

import anyio
import pydantic

from arbormcp._support.callables import Function
from arbormcp._wire.errors import ArgumentError
from arbormcp._wire.errors import ToolError as NativeToolError
from arbormcp._wire.messages import Schema

from ._arguments import CallArguments, SDKArguments
from ._component import Around, Component, Registry
from ._content import ToolResult
from ._context import Context, Deferred, active, current
from ._docstrings import Described, describe
from ._errors import InvalidSignature, ToolError
from ._function import PortedFunction
from ._records import hints_to_wire
from ._refusals import APPS, GENERAL, refuse, unsupported
from ._results import FastMCPResults, SDKResults, ported_result
from ._signatures import underlying

_HINTS = ("title", "readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")


class Tool(Component):
    """A tool, for `add_tool`. Make one with `Tool.from_function`."""

    _kind = "tool"
    _also_listed = ("input_schema", "output_schema")

    def __init__(
        self,
        *,
        annotations: Any = None,
        structured_output: bool | None = None,
        output_schema: Any = ...,
        exclude_args: Collection[str] | None = None,
        run_in_thread: bool | None = None,
        timeout: float | None = None,
        task: Any = None,
        app: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.annotations = annotations
        self.timeout = timeout
        self._structured = structured_output
        self._given_schema = None if output_schema is False else output_schema
        self._excluded = exclude_args or ()
        self._threaded = run_in_thread is not False
        self._native_options.update(task=_task_mode(task), app=self._page(app))

    @cached_property
    def parameters(self) -> Schema:
        """The input schema."""
        return self._arguments.schema

    @cached_property
    def output_schema(self) -> Schema | None:
        """The output schema."""
        return self._results.schema

    @property
    def _is_guarded(self) -> bool:
        """Whether the core checks the caller, or asks the user, before it runs."""
        return any(map(self._native_options.get, ("scopes", "visible", "confirm")))

    def _options(self) -> dict[str, Any]:
        if self.description is None:
            self.description = self._described.summary
        hints = hints_to_wire(self.annotations)
        if hints is not None:
            hints = {name: hints[name] for name in _HINTS if name in hints}
        return super()._options() | {
            # In place of MCP_CALL_TIMEOUT, and later than the framework's own error.
            "timeout": self.timeout and self.timeout + 1,
            "title": self._title(hints or {}),
            "annotations": hints,
            "input_schema": self.parameters,
            "output_schema": self.output_schema,
        }

    async def run(self, arguments: dict[str, Any]) -> ToolResult:
        """Call the function, past any middleware. Raises what that raises."""
        context = active() or Context(None, self._registry and self._registry.server)
        value = await self._ported.call(context, self._arguments.read(arguments))
        return ported_result(self._results.write(value))

    def _handler(self, registry: Registry, around: Around | None = None) -> Function:
        """With `around`, which stands for an overridden `call_tool`, that is called."""
        function = self._ported.without_injection
        if function is None or around is not None or self.timeout:
            return super()._handler(registry, around)
        read, write = self._arguments.read, self._results.write
        types, server = self._ported.plain_types(), registry.server

        # `_answer`, written out for the common case, which is worth what it saves.
        async def handler(**sent: Any) -> Any:
            token = current.set(Deferred(server, copy_context()))
            started = False
            try:
                if types is None or len(sent) != len(types):
                    sent = read(sent)
                else:
                    for name in sent:
                        if type(sent[name]) is not types.get(name):
                            sent = read(sent)
                            break
                started = True
                return write(await function(**sent))
            except Exception as error:
                raise self._failure(error, started=started) from None
            finally:
                current.reset(token)

        handler.__name__ = handler.__qualname__ = self._ported.name
        return handler

    async def _answer(self, context: Context, sent: dict[str, Any]) -> Any:
        arguments = None
        try:
            sent = dict(sent)
            supplied = self._ported.take_native(sent)
            arguments = self._arguments.read(sent) | supplied
            if not self.timeout:
                return self._results.write(await self._ported.call(context, arguments))
            with anyio.move_on_after(self.timeout):
                return self._results.write(await self._ported.call(context, arguments))
            raise TimeoutError(
                f"Tool {self.name!r} execution timed out after {self.timeout}s"
            )
        except Exception as error:
            raise self._failure(error, started=arguments is not None) from None

    def _failure(self, error: Exception, *, started: bool) -> Exception:
        # FastMCP also shows a failed check that the function itself made.
        is_shown = not started or not self._dialect.is_sdk
        if is_shown and isinstance(error, pydantic.ValidationError):
            error = ToolError(str(error))
        failure = self._wording.of_tool(self.name, error)
        if not started and type(failure) is NativeToolError:
            return ArgumentError(str(failure))  # The same reply, recorded as invalid.
        return failure

    @cached_property
    def _ported(self) -> PortedFunction:
        ported = PortedFunction(
            self.fn, self._dialect, threaded=self._threaded, excluded=self._excluded
        )
        if ported.takes_rest:
            raise InvalidSignature(f"{self.name}: a tool cannot take **kwargs.")
        return ported

    @cached_property
    def _described(self) -> Described:
        return describe(underlying(self.fn), self._dialect)

    @cached_property
    def _arguments(self) -> SDKArguments | CallArguments:
        ported, registry = self._ported, self._registry
        if self._dialect.is_sdk:
            return SDKArguments(ported.name, ported.parameters, self._dialect)
        return CallArguments(
            ported.name,
            ported.parameters,
            self._dialect,
            self._described.parameters,
            strict=registry is not None and registry.strict,
            inline=registry is None or registry.inlines,
        )

    @cached_property
    def _results(self) -> SDKResults | FastMCPResults:
        ported, dialect = self._ported, self._dialect
        if dialect.is_sdk or self._structured is not None:
            return SDKResults(ported.name, ported.returns, dialect, self._structured)
        inline = self._registry is None or self._registry.inlines
        hint = ported.returns
        if hint is type(None) and "return" not in ported.quoted:
            hint = Any
        return FastMCPResults(hint, dialect, self._given_schema, inline)

    def _title(self, hints: dict[str, Any]) -> str | None:
        if self.title is not None or self._dialect.is_sdk:
            return self.title
        if "title" in hints or not self._dialect.titles_every_tool:
            return hints.get("title")
        name = self.name
        if self._registry is not None and not self._is_renamed:
            name = self._registry.outer_key(self)
        return re.sub("[_-]", " ", name).title()

    def _page(self, app: Any) -> str | None:
        if app and not isinstance(app, str):
            refuse(unsupported(f"{self.name}: app= with anything but a URI", APPS))
            return None
        return app or None


FunctionTool = Tool


def _task_mode(task: Any) -> Any:
    """arbormcp's `task=` for FastMCP's, which may be a `TaskConfig`."""
    if task is None or isinstance(task, bool | str):
        return task
    modes = {"forbidden": None, "optional": True, "required": "required"}
    mode = vars(task).get("mode", "optional")
    if mode not in modes:
        refuse(unsupported(f"The task mode {mode!r}", GENERAL))
    return modes.get(mode)
