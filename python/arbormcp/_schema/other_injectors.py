"""Refuses parameters that another framework would inject, such as FastAPI's `Header`.

Taken for arguments, they would let a caller fill in what was meant to be supplied.
"""

from collections.abc import Iterable
from typing import Any

_SUPPLIED_BY = (
    "mcp.server.",
    "fastmcp.",
    "uncalled_for.",  # FastMCP's Depends
    "fastapi.params.",
    "fastapi.datastructures.",
    "fast_depends.",
    "dependency_injector.",
    "dishka.",
    "litestar.params.",
    "litestar.di.",
    "taskiq_dependencies.",
    "wireup.",
    "langchain_core.tools.",  # InjectedToolArg, and LangGraph's InjectedState
)
# A record that a FastAPI app shares may describe its fields with these.
_DESCRIPTIVE = ("Query", "Body", "Form", "Path")


def refuse_markers(items: Iterable[Any], *, in_record: bool) -> None:
    """Raises TypeError if a default or an item of `Annotated` asks for injection."""
    for item in items:
        cls = item if isinstance(item, type) else type(item)
        if cls.__name__ == "Depends":
            raise TypeError(
                "Depends works only on a parameter, as its default or around its whole "
                "type: `db: Annotated[Db | None, Depends(get_db)]`."
            )
        if not (in_record and cls.__name__ in _DESCRIPTIVE):
            refuse_class(cls)


def refuse_class(cls: type) -> None:
    """Raises TypeError for a class whose instances another framework supplies."""
    for base in cls.__mro__:
        if f"{base.__module__}.".startswith(_SUPPLIED_BY):
            framework = base.__module__.partition(".")[0]
            raise TypeError(
                f"{base.__name__} is {framework}'s, and is not supplied here. Take "
                "arbormcp's Context, and use ctx.state or ctx.elicit, or use Depends. "
                "To describe an argument, use pydantic's Field or msgspec's Meta."
            )
