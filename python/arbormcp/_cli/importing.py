"""Importing the user's code, and saying in one line where it failed."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from arbormcp._wire.errors import Error, StartupError


def split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the name in it, if any. A Windows drive's colon is no separator."""
    source, colon, name = reference.rpartition(":")
    if colon and not is_file(name):
        return source.strip(), name.strip()
    return reference, ""


def is_file(source: str) -> bool:
    return source.lower().endswith(".py") or "/" in source or "\\" in source


def import_source(source: str, directory: Path) -> ModuleType:
    """A file or a module, looked for from `directory`."""
    if is_file(source):
        return _import_file(directory / os.path.expanduser(source))
    if not all(part.isidentifier() for part in source.split(".")):
        raise StartupError(
            f"{source!r} is neither a .py, .toml or .json file nor the name of a module."
        )
    _search_first(directory.resolve())
    with blamed(source):
        return import_module(source)


def attribute(module: ModuleType, source: str, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise StartupError(f"{source} has nothing named {name!r}.")
        found = getattr(found, part)
    return found


@contextmanager
def blamed(subject: str) -> Iterator[None]:
    """Turn an exception into a `StartupError` with the file and line of the user's code."""
    try:
        yield
    except Exception as error:
        what = (
            str(error)
            if isinstance(error, Error)
            else f"{type(error).__name__}: {error}"
        )
        if isinstance(error, SyntaxError) and error.filename:
            subject, what = (
                f"{error.filename}:{error.lineno}",
                f"{type(error).__name__}: {error.msg}",
            )
        else:
            import sysconfig

            libraries = (
                sysconfig.get_path("stdlib"),
                sysconfig.get_path("purelib"),
                "<",
            )
            for frame, line in traceback.walk_tb(error.__traceback__):
                ours = (
                    frame.f_globals.get("__name__", "").partition(".")[0] == "arbormcp"
                )
                if not (ours or frame.f_code.co_filename.startswith(libraries)):
                    subject = f"{frame.f_code.co_filename}:{line}"
        raise StartupError(f"{subject}: {what}") from None


def _import_file(given: Path) -> ModuleType:
    if not given.is_file():
        raise StartupError(f"There is no file {given}.")
    path = given.resolve()
    parts, root = [path.stem], path.parent
    while (
        root / "__init__.py"
    ).is_file() and root.name.isidentifier():  # so that relative imports work
        parts, root = [root.name, *parts], root.parent
    _search_first(root)
    name = ".".join(parts)
    with blamed(str(given)):
        if len(parts) > 1:
            if str(path.parent) not in sys.path:
                sys.path.append(str(path.parent))
            return import_module(name.removesuffix(".__init__"))
        while name in sys.modules:  # as for a file named time.py
            if getattr(sys.modules[name], "__file__", None) == str(path):
                return sys.modules[name]
            name += "_"
        loader = SourceFileLoader(name, str(path))
        module = sys.modules[name] = module_from_spec(spec_from_loader(name, loader))  # type: ignore[arg-type]
        loader.exec_module(module)
        return module


def _search_first(directory: Path) -> None:
    if str(directory) not in sys.path[:1]:
        sys.path.insert(0, str(directory))
