"""No name, parameter, flag or variable of the latest release has gone."""

import ast
import re

import pytest

from arbormcp._support.settings import SETTINGS
from tests.release import rig
from tests.support import ROOT

ENTRY = re.compile(r"([^(]*)(?:\((.*)\))?(.*)")


def entries(file):
    """By name: the parameters, and the mark of a coroutine or a base class."""
    found = [ENTRY.fullmatch(line).groups() for line in file.read_text().splitlines()]
    return {name: (parameters, mark) for name, parameters, mark in found}


def described(parameters):
    """By name: each parameter's position, whether it has a keyword, and its default."""
    arguments = ast.parse(f"def f({parameters}): pass").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = {}
    for position, (one, default) in enumerate(zip(positional, defaults, strict=True)):
        found[one.arg] = position, one in arguments.args, default
    for one, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found[one.arg] = None, True, default
    for stars, one in ("*", arguments.vararg), ("**", arguments.kwarg):
        if one is not None:
            found[stars] = None, False, ast.Constant(...)
    return found


def takes_the_same_calls(old, new):
    old, new = described(old), described(new)
    for name, (position, keyword, default) in old.items():
        if name not in new or new[name][:2] != (position, keyword):
            return False
        now = new[name][2]
        if default is not None and (now is None or ast.dump(now) != ast.dump(default)):
            return False
    return all(new[name][2] is not None for name in new.keys() - old.keys())


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("a, b=1, c=2, *, d=3", True),
        ("a=0, b=1", True),
        ("a", False),
        ("a, b", False),
        ("a, b=2", False),
        ("a, c=2, b=1", False),
        ("a, *, b=1", False),
        ("a, /, b=1", False),
        ("a, b=1, *, c", False),
    ],
)
def test_the_comparison_of_signatures(new, kept):
    assert takes_the_same_calls("a, b=1", new) is kept


def test_names_stay_and_signatures_gain_only_optional_parameters():
    today = entries(ROOT / "tests" / "public_api.txt")
    for name, (parameters, mark) in entries(rig.MADE / "public_api.txt").items():
        assert name in today
        assert today[name][1] == mark, name
        if parameters != today[name][0]:
            assert takes_the_same_calls(parameters, today[name][0]), name


def test_variables_stay():
    released = (rig.MADE / "variables.txt").read_text().split()
    assert set(released) - set(SETTINGS) == set()
