"""Every public name has a docstring, and a place in the API reference."""

import ast
import inspect
import pkgutil
import re
from functools import cache
from itertools import pairwise

from tests.support import ROOT
from tests.support.public_api import PINNED, RETURNED

PATHS = {name: f"{path}.{name}" for path in RETURNED for name in RETURNED[path]}


def public_names():
    """Each pinned name, as a path that can be imported."""
    for name in re.findall(r"^[\w.]+", PINNED.read_text(), re.MULTILINE):
        first, dot, rest = name.partition(".")
        yield PATHS.get(first, first) + dot + rest


def owner_of(name):
    return pkgutil.resolve_name(name.rpartition(".")[0])


def has_docstring(name):
    value = pkgutil.resolve_name(name)
    if inspect.isclass(value) and value.__module__.startswith("arbormcp"):
        # A dataclass or named tuple makes one up from its signature.
        text = value.__doc__ or ""
        return bool(text) and not text.startswith(f"{value.__name__}(")
    if inspect.isroutine(value) or inspect.ismodule(value):
        return bool(inspect.getdoc(value))
    if isinstance(value, property):
        return bool(inspect.getdoc(value))
    return name.rpartition(".")[2] in described_variables()


@cache
def described_variables():
    """A variable's docstring is the string after it, which only the source has."""
    names = set()
    for path in (ROOT / "python").rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(source)):
            if not isinstance(node, ast.Module | ast.ClassDef):
                continue
            for first, second in pairwise(node.body):
                match first, second:
                    case (
                        ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)),
                        ast.Expr(ast.Constant(str())),
                    ):
                        names.add(name)
    return names


def test_every_public_name_has_a_docstring():
    names = list(public_names())
    assert len(names) > 300
    assert [name for name in names if not has_docstring(name)] == []


def test_every_public_name_is_in_the_reference():
    """A `::: path` line renders a class with its members, or a module's `__all__`."""
    rendered = []
    for page in (ROOT / "docs" / "reference").glob("*.md"):
        for path in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE):
            value = pkgutil.resolve_name(path)
            rendered.append(value)
            if inspect.ismodule(value):
                rendered += [getattr(value, name) for name in value.__all__]
    missing = [
        name
        for name in public_names()
        if inspect.ismodule(owner_of(name))
        and not any(pkgutil.resolve_name(name) is value for value in rendered)
    ]
    assert missing == []
