"""Imports the user's code from where it lies, and says in one line where it failed."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from arbormcp._log.redaction import quote_secret_names
from arbormcp._wire.errors import DefinitionError, Error, StartupError

_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", ".git")


def is_file(source: str) -> bool:
    """Whether the source is written as a path, as opposed to a module's name."""
    return source.lower().endswith(".py") or "/" in source or "\\" in source


def split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the name in it, if any."""
    source, colon, name = reference.rpartition(":")
    # A path after the colon means that it belongs to a Windows drive.
    if not colon or is_file(name):
        return reference, ""
    return source.strip(), name.strip()


def import_source(source: str, directory: Path) -> ModuleType:
    """A file or a module, looked for from `directory`. Raises `StartupError`."""
    if is_file(source):
        return _import_file(directory / os.path.expanduser(source))
    if not all(part.isidentifier() for part in source.split(".")):
        raise StartupError(
            f"{source!r} is neither a .py, .toml or .json file "
            "nor the name of a module."
        )
    directory = directory.resolve()
    _search_first(directory)
    _search_last(module_roots(directory))
    with reporting_user_errors(source):
        return import_module(source)


def module_roots(directory: Path) -> list[Path]:
    """Where a module that is named from `directory` may lie."""
    candidates = [directory, directory / "src", *import_roots(directory)]
    return [root for root in dict.fromkeys(candidates) if root.is_dir()]


def package_root(file: Path) -> Path:
    """The folder that holds the file's outermost package, or else the file."""
    top = file.parent
    while (top / "__init__.py").is_file() and top.name.isidentifier():
        top = top.parent
    return top


def attribute(module: ModuleType, source: str, name: str) -> Any:
    """What a dotted name refers to in the module. Raises `StartupError`."""
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise StartupError(f"{source} has nothing named {name!r}.")
        found = getattr(found, part)
    return found


@contextmanager
def reporting_user_errors(subject: str) -> Iterator[None]:
    """Turn an exception into a `StartupError` with the user's file and line."""
    try:
        yield
    except Exception as error:
        raise StartupError(f"{_place(error) or subject}: {_wording(error)}") from None


def _place(error: Exception) -> str | None:
    """The last line of the user's own code that the error passed through."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}"
    import sysconfig

    libraries = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<"
    place = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        package, _, _ = frame.f_globals.get("__name__", "").partition(".")
        file = frame.f_code.co_filename
        if package != "arbormcp" and not file.startswith(libraries):
            place = f"{file}:{line}"
    return place


def _wording(error: Exception) -> str:
    if isinstance(error, DefinitionError):
        return quote_secret_names(str(error))
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"{type(error).__name__}: {error.msg}"
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError):
        text += ". Install it, or add the folder that holds it to PYTHONPATH."
    return text


def _import_file(given: Path) -> ModuleType:
    if not os.path.isfile(given):
        raise StartupError(f"There is no file {given}.")
    path = given.resolve()
    # A file in a package is imported as a part of it, so that relative imports work.
    top = package_root(path)
    roots = [*import_roots(path.parent), *fallback_roots(path.parent)]
    _search_first(top)
    _search_last([path.parent, *roots])
    with reporting_user_errors(str(given)):
        if top == path.parent:
            return _import_script(path, _namespace_of(path.parent, roots))
        name = ".".join([*path.parent.relative_to(top).parts, path.stem])
        return _import_member(name.removesuffix(".__init__"), path)


def _import_member(name: str, path: Path) -> ModuleType:
    """Import a module of a package. Neighbours that use its short name get it too.

    Otherwise `from app import server` would run shop/app.py a second time, and they
    would declare their tools on a server that nobody serves.
    """
    spec = find_spec(name)  # This imports the packages above it.
    if spec is None or spec.loader is None or name in sys.modules:
        return import_module(name)
    module = sys.modules[name] = module_from_spec(spec)
    if path.stem.isidentifier() and path.stem not in sys.modules:
        by_short_name = find_spec(path.stem)
        if by_short_name is not None and by_short_name.origin == str(path):
            sys.modules[path.stem] = module
    package, _, member = name.rpartition(".")
    spec.loader.exec_module(module)
    if package:
        setattr(sys.modules[package], member, module)
    return module


def _import_script(path: Path, package: ModuleType | None) -> ModuleType:
    """Import a file under its own name, and as a member of `package`.

    It runs once, whichever of the two names its neighbours import it by.
    """
    name = path.stem
    while name in sys.modules:  # as for a file named time.py
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    full_name = name
    if package is not None:
        full_name = f"{package.__name__}.{path.stem}"
        if full_name in sys.modules:
            return sys.modules[full_name]

    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = module_from_spec(spec)
    sys.modules[name] = sys.modules[full_name] = module
    if package is not None:
        spec.name = full_name
        module.__package__ = package.__name__
        setattr(package, path.stem, module)
    loader.exec_module(module)
    return module


def _namespace_of(directory: Path, roots: list[Path]) -> ModuleType | None:
    """The package that a folder without `__init__.py` is, seen from a root."""
    root = next((root for root in roots if directory.is_relative_to(root)), directory)
    package = None
    names: list[str] = []
    for name in directory.relative_to(root).parts:
        names.append(name)
        if not name.isidentifier():
            return None
        spec = find_spec(".".join(names))
        # With an origin it is another module, or has code that nobody asked to run.
        if spec is None or spec.origin is not None:
            return None
        package = import_module(spec.name)
    return package


def _search_first(directory: Path) -> None:
    if str(directory) not in sys.path[:1]:
        sys.path.insert(0, str(directory))


def _search_last(directories: list[Path]) -> None:
    """Last, so that a folder such as `redis/` hides no installed package."""
    for directory in directories:
        if str(directory) not in sys.path:
            sys.path.append(str(directory))


def import_roots(directory: Path) -> list[Path]:
    """For code in `directory`: the project's `src` and its root, nearest first.

    They depend on where the code lies, and not on where it is started from.
    """
    roots: list[Path] = []
    for folder in (directory, *directory.parents):
        if _is_too_wide(folder):
            break
        if any(os.path.exists(folder / marker) for marker in _MARKERS):
            roots += _with_src(folder)
            return list(dict.fromkeys(roots))
        if folder.name == "src" and not roots:
            roots.append(folder)
    if roots and not _is_too_wide(roots[0].parent):
        roots.append(roots[0].parent)
    return roots


def fallback_roots(directory: Path) -> list[Path]:
    """Where nothing marks a project, the current directory stands for its root."""
    if import_roots(directory):
        return []
    try:
        here = Path.cwd().resolve()
    except OSError:  # it was deleted
        return []
    if not directory.is_relative_to(here) or _is_too_wide(here):
        return []
    return [root for root in _with_src(here) if root != directory]


def _with_src(root: Path) -> list[Path]:
    if (root / "src").is_dir():
        return [root / "src", root]
    return [root]


def _is_too_wide(folder: Path) -> bool:
    """A home directory is no project, though it may be a git repository."""
    return folder == folder.parent or str(folder) == os.path.expanduser("~")
