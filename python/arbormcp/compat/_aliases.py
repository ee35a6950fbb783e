"""Makes `fastmcp` and `mcp.server` mean this package, for an unedited server."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from arbormcp import StartupError, compat

from . import _dialect as dialects
from ._refusals import GENERAL, advice_for, stand_in, unsupported
from ._server import FastMCP

_ROOTS = ("fastmcp", "fastmcp_tasks", "mcp.server")
# Everything in these is the low-level API, whatever else has the same name.
_LOW_LEVEL = ("mcp.server.lowlevel", "mcp.server.stdio")


class _SDKFastMCP(FastMCP):
    @staticmethod
    def _default_dialect() -> dialects.Dialect:
        return dialects.named("mcp 1")


class _StandaloneFastMCP(FastMCP):
    _default_dialect = dialects.of_fastmcp


for _cls in (_SDKFastMCP, _StandaloneFastMCP):
    _cls.__name__ = _cls.__qualname__ = "FastMCP"


def install() -> None:
    """From now on, in this process. Raises StartupError if it is too late."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    for root in _ROOTS:
        if root in sys.modules:
            raise StartupError(f"{root} was imported before --compat could replace it.")
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "mcp" and PathFinder.find_spec(name) is None:
            return ModuleSpec(name, self, is_package=True)
        if not any(f"{name}.".startswith(f"{root}.") for root in _ROOTS):
            return None
        # Servers try one import after another to find out which version they have.
        if _exists(name) is False:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """An alias has no code."""


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        module = self.__name__
        origin = f"{module}.{name}"
        if name == "__version__" and module == "fastmcp":
            return "{}.{}.0".format(*dialects.of_fastmcp().version)
        if name.startswith("__") or module == "mcp":
            raise AttributeError(name)
        if name == "FastMCP":
            is_sdk = module.startswith("mcp.")
            return _SDKFastMCP if is_sdk else _StandaloneFastMCP
        if name == "MCPServer" and _exists("mcp.server.mcpserver") is False:
            raise AttributeError(name)
        if name in compat.__all__ and not module.startswith(_LOW_LEVEL):
            return getattr(compat, name)
        if _exists(origin):
            __import__(origin)
            return sys.modules[origin]
        # A stand-in for a constant would be a wrong value, and nothing would say so.
        importer = sys._getframe(1).f_globals.get("__name__", "")
        if name.isupper() and not importer.startswith("mcp."):
            raise unsupported(origin, advice_for(origin) or GENERAL)
        return stand_in(origin)


def _exists(module: str) -> bool | None:
    """Whether the installed framework has the module. None if none is installed."""
    top, *rest = module.split(".")
    spec = PathFinder.find_spec(top)
    if spec is None or not spec.submodule_search_locations:
        return None
    if rest and not rest[-1].islower():  # a class, on a file system that ignores case
        return False
    path = Path(next(iter(spec.submodule_search_locations)), *rest)
    return path.is_dir() or path.with_suffix(".py").is_file()
