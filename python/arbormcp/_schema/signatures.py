"""Finds what a callable declares, through partials, decorators and late annotations."""

import builtins
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial, partialmethod
from inspect import Parameter
from types import FrameType, FunctionType
from typing import Any

from arbormcp._wire.errors import DefinitionError

Scope = tuple[dict[str, Any], dict[str, Any]]

# Past this, an object makes up a `__wrapped__` whenever it is asked for one.
MAX_FUNCTION_WRAPPERS = 200

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# `functools.wraps` copies this from a partial that has no docstring of its own.
_PARTIAL_DOCS = (partial.__doc__, partialmethod.__doc__)


def _layers(function: Any) -> list[Any]:
    """The callable, then each one that it hands its call to."""
    layers = [function]
    if type(function) is FunctionType and not function.__dict__:
        return layers
    while len(layers) < MAX_FUNCTION_WRAPPERS:
        inner = _beneath(layers[-1])
        if inner is None:
            return layers
        layers.append(inner)
    raise DefinitionError(f"A {type(function).__name__} wraps itself without end.")


def _beneath(layer: Any) -> Any:
    if isinstance(layer, partial | partialmethod):
        return layer.func
    if inspect.ismethod(layer):
        return layer.__func__
    # The function that a class makes of a partialmethod points back at it.
    for link in ("__partialmethod__", "_partialmethod", "__wrapped__"):
        if hasattr(layer, link):
            return getattr(layer, link)
    if inspect.isroutine(layer) or inspect.isclass(layer):
        return None
    return type(layer).__call__


def underlying(function: Any) -> Any:
    """The plain function that holds the annotations and the docstring."""
    return _layers(function)[-1]


def bound_names(function: Any) -> set[str]:
    """The parameters that a partial has filled, under however many wrappers.

    Such a value is often a client or a secret: never to be published or replaced.
    """
    names: set[str] = set()
    for layer in reversed(_layers(function)):
        for hidden in _enclosed_partials(layer):
            names.update(hidden.keywords)
        if not isinstance(layer, partial | partialmethod):
            continue
        if layer.args:
            parameters = list(signature_of(layer.func).parameters.values())
            if isinstance(layer, partialmethod):
                del parameters[:1]  # self
            free = [
                parameter.name
                for parameter in parameters
                if parameter.kind in _POSITIONAL and parameter.name not in names
            ]
            names.update(free[: len(layer.args)])
        names.update(layer.keywords)
    return names


def _enclosed_partials(layer: Any) -> list[partial[Any]]:
    """A wrapper may copy only a signature, which shows bound values as defaults."""
    if type(layer) is not FunctionType or "__signature__" not in layer.__dict__:
        return []
    enclosed = []
    for cell in layer.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            enclosed.append(cell.cell_contents)
    return [value for value in enclosed if isinstance(value, partial)]


def name_of(function: Any) -> str:
    """How an error message names the function."""
    return f"{underlying(function).__qualname__.rpartition('<locals>.')[2]}()"


def docstring_of(function: Any) -> str | None:
    """The outermost function's docstring, or else that of a callable object's class."""
    layers = _layers(function)
    if len(layers) == 1:
        return function.__doc__  # type: ignore[no-any-return]
    functions = [
        layer
        for layer in layers
        if inspect.isroutine(layer) or isinstance(layer, partial)
    ]
    for layer in (*functions, *layers):
        if layer.__doc__ and layer.__doc__ not in _PARTIAL_DOCS:
            return str(layer.__doc__)
    return None


def return_annotation(function: Any) -> Any:
    """`Any` if there is none."""
    is_bare = type(function) is FunctionType and not function.__dict__
    if is_bare and sys.version_info < (3, 14):
        # The usual case needs no second signature.
        return function.__annotations__.get("return", Any)
    signature = signature_of(function)
    if signature.return_annotation is signature.empty:
        return Any
    return signature.return_annotation


def signature_of(function: Any) -> inspect.Signature:
    """`inspect.signature`, but a name that is not defined stays a forward reference.

    From Python 3.14 on, the plain call evaluates annotations, and raises NameError
    for what is imported only for the type checker.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def can_take(function: Any, count: int) -> bool:
    """Whether it can be called with this many positional arguments."""
    try:
        signature_of(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions do not say.
        pass
    return True


def scope_of(owner: Any) -> Scope:
    """The globals and locals among which a function, class or alias was written."""
    module = sys.modules.get(getattr(owner, "__module__", ""))
    outer = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
    names: dict[str, Any] = {}
    if "." in getattr(owner, "__qualname__", ""):
        names = _enclosing_names(owner, outer)
    for variable in getattr(owner, "__type_params__", ()):
        names[variable.__name__] = variable
    return outer, names


def _enclosing_names(owner: Any, outer: dict[str, Any]) -> dict[str, Any]:
    """The names of the functions and the class that enclose `owner`."""
    qualname = owner.__qualname__
    names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        encloses = qualname.startswith(frame.f_code.co_qualname + ".")
        if encloses and frame.f_globals is outer:
            names = dict(frame.f_locals) | names
        frame = frame.f_back

    cls = (outer | names).get(qualname.split(".")[-2])
    if isinstance(cls, type):
        names |= nested_classes(cls)
        names |= {one.__name__: one for one in getattr(cls, "__type_params__", ())}
    for name, value in tuple(names.items()):
        # A method called `list` or `date` must not hide the type.
        if inspect.isfunction(value) and (name in outer or name in vars(builtins)):
            del names[name]
    for index, cell in enumerate(getattr(owner, "__closure__", None) or ()):
        with suppress(ValueError):  # not assigned yet
            names[owner.__code__.co_freevars[index]] = cell.cell_contents
    return names


def nested_classes(cls: type) -> dict[str, type]:
    """The classes that the body of `cls` names."""
    return {name: one for name, one in vars(cls).items() if isinstance(one, type)}


@contextmanager
def declaring(where: str) -> Iterator[None]:
    """Turns what a bad annotation raises into a DefinitionError."""
    try:
        yield
    except NameError as error:
        raise DefinitionError(
            f"{where}: cannot resolve the annotation: {error}. Define or import that "
            "name before this declaration, outside `if TYPE_CHECKING`."
        ) from None
    except (TypeError, ValueError, SyntaxError, AttributeError) as error:
        raise DefinitionError(f"{where}: {error}") from None
