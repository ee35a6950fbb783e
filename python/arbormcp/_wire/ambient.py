"""The request being served, for code below the engine that labels its output."""

from contextvars import ContextVar
from typing import Protocol


class Labelled(Protocol):
    id: int | str
    method: str
    name: str  # the tool, prompt or resource; empty when the method has none


current_call: ContextVar[Labelled | None] = ContextVar("arbormcp.call", default=None)
