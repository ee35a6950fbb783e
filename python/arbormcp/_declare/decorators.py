"""`tool`, `resource`, `prompt` and `route`.

On a server they register at once. On their own they leave a mark, for a class or a
plugin to collect.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from arbormcp._support.callables import Function, label
from arbormcp._wire.errors import DefinitionError

from .builders import build_prompt, build_resource, build_tool
from .definitions import Binding, Definition
from .options import PromptOptions, ResourceOptions, ToolOptions

F = TypeVar("F", bound=Function)

# Builds the definition of a function; with a binding, of a method.
Mark = Callable[[Function, Binding | None], Definition]

_MARKS = "__arbormcp_marks__"


class Decorators:
    """Each decorator returns its function unchanged."""

    def _declare(self, function: Function, mark: Mark) -> None:
        target = getattr(function, "__func__", function)
        is_descriptor = isinstance(function, staticmethod | classmethod)
        if target is not function and not is_descriptor:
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
        """Declare a tool.

        Its signature gives the schemas, and its docstring the descriptions. A mistake
        in either, or in an option, raises `DefinitionError`.
        """
        return self._decorate(build_tool, function, options)

    @overload
    def prompt(self, function: F, /, **options: Unpack[PromptOptions]) -> F: ...
    @overload
    def prompt(
        self, function: str | None = None, /, **options: Unpack[PromptOptions]
    ) -> Callable[[F], F]: ...
    def prompt(self, function: Any = None, /, **options: Any) -> Any:
        """Declare a prompt, which returns text, a `Message`, or a list of them.

        Raises `DefinitionError` for a mistake in the declaration.
        """
        return self._decorate(build_prompt, function, options)

    def resource(
        self, uri: str, **options: Unpack[ResourceOptions]
    ) -> Callable[[F], F]:
        """Declare a resource. A URI's variables, as in `note://{id}`, are arguments.

        Raises `DefinitionError` for a mistake in the declaration.
        """
        if not isinstance(uri, str):
            raise DefinitionError(
                f'{label(uri)}: a resource needs a URI, as in resource("notes://all").'
            )
        build = partial(build_resource, uri)
        decorate: Callable[[F], F] = self._decorate(build, None, {**options})
        return decorate

    def route(
        self,
        path: str,
        methods: Collection[str] = ("GET",),
        *,
        public: bool = False,
        scopes: Collection[str] = (),
        timeout: float | None = None,
    ) -> Callable[[F], F]:
        """Declare a plain HTTP handler, with Starlette's request and response.

        It is behind the server's authentication and guards, unless it is `public`.
        Raises `DefinitionError` for a mistake, and without the `routes` extra.
        """
        from .http_routes import build_route

        if not isinstance(path, str):
            raise DefinitionError(
                f'{label(path)}: a route needs a path, as in route("/webhook").'
            )
        options = {
            "methods": methods,
            "public": public,
            "scopes": scopes,
            "timeout": timeout,
        }
        build = partial(build_route, path)
        decorate: Callable[[F], F] = self._decorate(build, None, options)
        return decorate

    def _decorate(
        self, build: Callable[..., Definition], function: Any, options: dict[str, Any]
    ) -> Any:
        if isinstance(function, str):
            options = {"name": function, **options}
            function = None

        def mark(function: Function, binding: Binding | None) -> Definition:
            return build(function, options, binding)

        def decorate(function: F) -> F:
            self._declare(function, mark)
            return function

        if function is None:
            return decorate
        return decorate(function)


def marks(member: object) -> tuple[Mark, ...]:
    """What the standalone decorators have left on a function or a method."""
    function = getattr(member, "__func__", member)
    found = getattr(function, _MARKS, ())
    if isinstance(found, tuple):
        return found
    return ()  # A mock has every attribute.


_standalone = Decorators()
tool = _standalone.tool
resource = _standalone.resource
prompt = _standalone.prompt
route = _standalone.route
