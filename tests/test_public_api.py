"""The names that the manual shows are pinned, and type checkers see through them."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from enum import Enum

import msgspec

import arbormcp
from tests.support.public_api import PINNED, RETURNED

BUILT_BY_THE_FRAMEWORK = {"App", "Context", "Logger", "PluginContext", "Task"}
CALLED_BY_HTTPX = {"async_auth_flow", "sync_auth_flow"}


def signature(function):
    """Without annotations, whose spelling differs between Python versions."""
    parameters = [
        one.replace(annotation=one.empty)
        for one in inspect.signature(function).parameters.values()
    ]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(parameters)))


def entries(name, value):
    if inspect.isroutine(value) and callable(value):
        suffix = " async" if inspect.iscoroutinefunction(value) else ""
        yield f"{name}{signature(value)}{suffix}"
        return
    if not inspect.isclass(value):
        yield name
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("arbormcp")]
    if issubclass(value, dict):
        yield from (f"{name}[{key}]" for key in value.__annotations__)
        return
    declared = issubclass(value, msgspec.Struct | tuple) or any(
        "__init__" in vars(base) for base in ours
    )
    constructed = (
        declared
        and value.__name__ not in BUILT_BY_THE_FRAMEWORK
        and not issubclass(value, Enum)
    )
    parent = f" < {value.__base__.__name__}" if issubclass(value, Exception) else ""
    yield name + (signature(value) if constructed else "") + parent
    fields = inspect.signature(value).parameters if constructed else ()
    for member in sorted(
        {member for base in ours for member in vars(base) if member[0] != "_"}
    ):
        if member not in {*fields, *CALLED_BY_HTTPX}:
            yield from entries(f"{name}.{member}", getattr(value, member))


def public_api():
    modules = [
        f"arbormcp.{one.name}"
        for one in pkgutil.iter_modules(arbormcp.__path__)
        if one.name[0] != "_"
    ]
    for path in ["arbormcp", *modules]:
        module = importlib.import_module(path)
        for name in module.__all__:
            if path == "arbormcp.compat":
                # The manual shows the names. Their members are the other frameworks',
                # and tests/compat compares them with those.
                yield f"{path}.{name}"
            else:
                yield from entries(f"{path}.{name}", getattr(module, name))
    for path, names in RETURNED.items():
        for name in names:
            yield from entries(name, getattr(importlib.import_module(path), name))
    usage = subprocess.run(
        [sys.executable, "-m", "arbormcp", "--help"], capture_output=True, text=True
    ).stdout
    for command in re.findall(r"^  (\w+)  ", usage, re.MULTILINE):
        text = subprocess.run(
            [sys.executable, "-m", "arbormcp", command, "--help"],
            capture_output=True,
            text=True,
        ).stdout
        flags = {
            flag
            for line in re.findall(r"^  -.*?(?=  |$)", text, re.MULTILINE)
            for flag in re.findall(r"--[a-z-]+", line)
        }
        yield from (
            f"$ arbormcp {command} {flag}" for flag in sorted(flags - {"--help"})
        )


def test_the_public_api_is_the_pinned_one():
    """After adding to it: python -m tests.test_public_api"""
    assert list(public_api()) == PINNED.read_text().splitlines()


USER_CODE = """
from dataclasses import dataclass
from typing import Any, assert_type

from arbormcp import Context, Plugin, PluginContext, Server, http, service, tool
from arbormcp.pagination import Page, paginate

server = Server("typed")

@dataclass
class Reason:
    text: str

@server.tool
async def bare(n: int, ctx: Context[list[str]]) -> str:
    assert_type(await ctx.elicit("Why?", Reason), Reason)
    assert_type(await ctx.elicit("Sure?", bool), bool)
    assert_type(await ctx.elicit("Raw?", {"type": "object"}), dict[str, Any])
    assert_type(ctx.state, list[str])
    return ""

@server.tool(timeout=3)
def called(n: int, ctx: Context) -> Page[int]:
    assert_type(ctx.block_on(ctx.elicit("Why?", Reason)), Reason)
    return paginate([n])

@server.resource("a://{n}")
def read(n: int) -> bytes:
    return b""

@service("shop", "1")
class Shop:
    @tool
    def price(self, item: str) -> float:
        return 1.0

class Audit(Plugin):
    schema = Reason
    async def setup(self, ctx: PluginContext, config: Reason) -> None: ...
    def on_shutdown(self) -> None: ...

async def use(ctx: Context[list[str]]) -> None:
    assert_type(await bare(1, ctx), str)
    assert_type(called(1, ctx), Page[int])
    assert_type(Shop().price("pen"), float)
    api = http.Client("https://shop.example")
    assert_type(await api.get("/", type=Page[int] | None), Page[int] | None)
    assert_type(await api.post("/", type=list[int]), list[int])
    (await api.get("/"))["anything"]
    # Strict mode reports an ignore that is not needed, so these must be errors.
    read("one")  # type: ignore[arg-type]
    server.tool(timeot=3)  # type: ignore[call-overload]
"""


def test_a_strict_mypy_run_keeps_the_types(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "user.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
