"""Finishes a config file's `${caller:NAME}` for each caller.

A person may enter any value, so it is written as its place demands: it can add no flag
to a command, no step to a path, no part to a URL and no member to JSON or a cookie.
A header is checked where it is sent, and no shell runs a command.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal
from urllib.parse import quote

from arbormcp._config.description import CallerText, Key, Text
from arbormcp._core.call.context import Context
from arbormcp._log.redaction import touch_secrets
from arbormcp._support.caller_values import OfCaller
from arbormcp._support.settings import is_set
from arbormcp._wire.errors import Denied

Place = Literal["argument", "cookie", "header", "other"]

_IN_URL = re.compile(r"://[^\s\"']*$")
_IN_PATH = re.compile(r"""((^|=)([~.]*|\w:)[/\\][^"']*|[/\\][^\s"']*)$""")
_UNESCAPED_QUOTE = re.compile(r'(?<!\\)"')


class CallerTexts:
    """Makes functions of the `Context`. `keys` gives the file's keys as they are now.

    So a key's new value changes no server's entry, and disturbs no other caller.
    """

    def __init__(self, keys: Callable[[], Mapping[str, Key]]) -> None:
        self._keys = keys

    def value(self, text: Text, place: Place = "other") -> str | OfCaller:
        """The text itself, or the function that finishes it."""
        if isinstance(text, str):
            return text

        entered = {name: _secret(name) for name in text.names() if name != "id"}

        async def finish(ctx: Context) -> str:
            is_key = ctx.principal is not None and ctx.principal.id in self._keys()
            values = {
                name: self._known(name, ctx)
                if is_key or name not in entered
                else await entered[name](ctx)
                for name in text.names()
            }
            return _filled(text, values, place)

        # Named, they would make the start insist on what a file of keys does not need.
        if is_set("MCP_LOGIN_PROVIDER") and is_set("MCP_STORE_URL"):
            finish.caller_accounts = list(entered.values())  # type: ignore[attr-defined]
        return finish

    def argument(self, text: CallerText) -> OfCaller:
        """For a tool's fixed argument, which cannot wait for a person to enter it."""
        return lambda ctx: _filled(
            text, {name: self._known(name, ctx) for name in text.names()}, "other"
        )

    def headers(self, headers: Mapping[str, Text]) -> dict[str, Any]:
        """Raises `ValueError` if the file's own part of one could never be sent."""
        for name, text in headers.items():
            if isinstance(text, CallerText):
                from arbormcp._http.headers import checked

                parts = (one if isinstance(one, str) else "x" for one in text.parts)
                checked({name: "".join(parts)})
        return {
            name: self.value(text, "cookie" if name.lower() == "cookie" else "header")
            for name, text in headers.items()
        }

    def _known(self, name: str, ctx: Context) -> str:
        """The caller's id, or a value of the caller's key. Raises `Denied`."""
        if ctx.principal is None:
            raise Denied(
                f"This needs the caller's {name}, and the caller is not authenticated. "
                "Serve the file over HTTP, and call its URL with a key."
            )
        if name == "id":
            return ctx.principal.id
        key = self._keys().get(ctx.principal.id)
        if key is None or name not in key.values:
            raise Denied(
                f"This caller has no {name}. The server's operator can add it to the "
                "values of the caller's key."
            )
        touch_secrets([key.values[name]])
        return key.values[name]


def _secret(name: str) -> OfCaller:
    from arbormcp._accounts.credentials import CallerSecret

    return CallerSecret(name)


def _filled(text: CallerText, values: Mapping[str, str], place: Place) -> str:
    """Raises `Denied` for a value that its place cannot hold."""
    result = ""
    written = ""  # The file's own text so far, which alone decides the place.
    for index, part in enumerate(text.parts):
        if isinstance(part, str):
            result += part
            written += part
            continue
        following = text.parts[index + 1 : index + 2]
        begins_path = any(str(one).startswith(("/", "\\")) for one in following)
        try:
            result += _escaped(values[part.name], written, begins_path, place)
        except ValueError as error:
            raise Denied(
                f"This caller's {part.name} cannot be used, since it {error}."
            ) from None
    return result


def _escaped(value: str, before: str, begins_path: bool, place: Place) -> str:
    if place == "argument" and not before and value.startswith("-"):
        raise ValueError("begins with '-', as a flag does")
    if place == "cookie" and ";" in value:
        raise ValueError("has a ';', which ends a cookie")
    is_in_url = _IN_URL.search(before)
    is_in_path = _IN_PATH.search(before) or begins_path
    if is_in_url or (is_in_path and place not in ("header", "cookie")):
        if not value.strip(". "):
            raise ValueError("names no file of its own")
        # A person's id has slashes. With '%' too, no two values give one name.
        unsafe = r"[^A-Za-z0-9_.~-]" if is_in_url else r"[%/\\:,;]"
        value = re.sub(unsafe, lambda one: quote(one[0], safe=""), value)
    if len(_UNESCAPED_QUOTE.findall(before)) % 2:
        value = json.dumps(value)[1:-1]
    # As in `--header "Authorization: ..."`. A value on its own may be a PEM key.
    if before and re.search(r"[\r\n]", value):
        raise ValueError("has a line break")
    return value
