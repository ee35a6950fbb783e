"""`tool`, `resource` and `prompt`: on a server they register at once, on their own they leave a mark."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from arbormcp._support.callables import label
from arbormcp._wire.errors import DefinitionError

from .builders import build_prompt, build_resource, build_tool
from .definitions import Binding, Definition
from .options import Function, PromptOptions, ResourceOptions, ToolOptions

F = TypeVar("F", bound=Function)

# Builds the definition of a function; with a binding, of a method.
Mark = Callable[[Function, Binding | None], Definition]

_MARKS = "__arbormcp_marks__"


class Decorators:
    """Each decorator returns its function unchanged."""

    def _declare(self, function: Function, mark: Mark) -> None:
        target = getattr(function, "__func__", function)
        if target is not function and not isinstance(
            function, staticmethod | classmethod
        ):
            raise DefinitionError(
                f"{label(function)}: decorate the method where its class defines it."
            )
        setattr(target, _MARKS, (*marks(target), mark))

    @overload
    def tool(self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...
    @overload
    def tool(
        self, function: str | None = None, /, **options: Unpack[ToolOptions]
    ) -> Callable[[F], F]: ...
    def tool(self, function: Any = None, /, **options: Any) -> Any:
        """Declare a tool. Its signature gives the schemas, and its docstring the descriptions."""
        return self._decorate(build_tool, function, options)

    @overload
    def prompt(self, function: F, /, **options: Unpack[PromptOptions]) -> F: ...
    @overload
    def prompt(
        self, function: str | None = None, /, **options: Unpack[PromptOptions]
    ) -> Callable[[F], F]: ...
    def prompt(self, function: Any = None, /, **options: Any) -> Any:
        """Declare a prompt, which returns text, a `Message`, or a list of them."""
        return self._decorate(build_prompt, function, options)

    def resource(
        self, uri: str, **options: Unpack[ResourceOptions]
    ) -> Callable[[F], F]:
        """Declare a resource. Variables in the URI, as in `note://{id}`, become arguments."""
        if not isinstance(uri, str):
            raise DefinitionError(
                f'{label(uri)}: a resource needs a URI, as in resource("notes://all").'
            )
        return self._decorate(partial(build_resource, uri), None, {**options})  # type: ignore[no-any-return]

    def _decorate(
        self, build: Callable[..., Definition], function: Any, options: dict[str, Any]
    ) -> Any:
        if isinstance(function, str):
            function, options = None, {"name": function, **options}

        def decorate(function: F) -> F:
            self._declare(
                function, lambda function, binding: build(function, options, binding)
            )
            return function

        return decorate if function is None else decorate(function)


def marks(member: object) -> tuple[Mark, ...]:
    found = getattr(getattr(member, "__func__", member), _MARKS, ())
    return found if isinstance(found, tuple) else ()


_standalone = Decorators()
tool = _standalone.tool
resource = _standalone.resource
prompt = _standalone.prompt
