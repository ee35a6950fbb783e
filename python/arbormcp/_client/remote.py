"""Where another MCP server is, and what may be sent to it."""

import os
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from arbormcp._support.accounts import CallerAccount
from arbormcp._support.caller_values import (
    CallerValues,
    OfCaller,
    depends_on_caller,
    value_for,
    values_for,
)
from arbormcp._support.retry import Backoff
from arbormcp._wire.errors import ToolError
from arbormcp._wire.revisions import REVISIONS

if TYPE_CHECKING:
    import httpx

Word = str | os.PathLike[str]


class Remote:
    """A server to start as a child process, or to reach at a URL.

    It holds no connection: give it to `Client` or to `Server.mount`. Raises
    `ValueError` or `TypeError` for an option that does not suit the target.

    When it is mounted, `env`, `headers`, any of their values, `auth`, `cwd` and any
    argument of the command may be a plain or async function of the caller's `Context`.
    What it gives is used for that caller alone. Except as an argument, None leaves the
    value out.

    Args:
        target: A URL; or a command as a list of words, which runs without a shell.
        env: The child's variables. It inherits only `PATH`, `HOME` and the like.
        cwd: The child's working directory.
        headers: Sent with every request, and only to the URL's origin.
        auth: A bearer key, or an `httpx.Auth` such as `BrowserLogin`. When mounted,
            also a `CallerLogin`.
        revision: The protocol revision to speak. With none, the newest in common.
        restart: When mounted, the delays between attempts to reconnect.
        required: When mounted, whether start-up fails if this server is down.
        concurrency: The most calls that are open at once on one connection. The rest
            wait their turn.
        shared: When mounted, whether all callers use one connection. By default they
            do only if the server is on 2026-07-28 or later, and nothing here is a
            function. Otherwise each principal has its own.
        stateless: When mounted, says that the server keeps nothing between calls, so
            that each worker may have its own child or session. Otherwise one worker
            serves.
        idle_timeout: When mounted, the seconds after which an unused connection is
            closed. By default, 600 for a principal's own, and never for any other.
        max_connections: When mounted, the most connections that are open at once.
    """

    def __init__(
        self,
        target: str | Sequence[Word | OfCaller],
        *,
        env: CallerValues | None = None,
        cwd: Word | OfCaller | None = None,
        headers: CallerValues | None = None,
        auth: "str | httpx.Auth | OfCaller | None" = None,
        revision: str | None = None,
        restart: Backoff | None = None,
        required: bool = False,
        concurrency: int | None = None,
        shared: bool | None = None,
        stateless: bool = False,
        idle_timeout: float | None = None,
        max_connections: int = 64,
    ) -> None:
        self.url: str | None = None
        words: Sequence[Word | OfCaller] = ()
        if isinstance(target, str):
            self.url = _checked_url(target)
            if env or cwd is not None:
                raise ValueError("env= and cwd= go with a command, not with a URL.")
        else:
            words = _checked_program(target)
            if headers or auth is not None:
                raise ValueError(
                    "headers= and `auth=` go with a URL. "
                    "Give a command its keys in env=."
                )
        if isinstance(auth, CallerAccount):
            auth = auth._for_server(self.url)
        self._given = _Settings(words, env or {}, cwd, headers or {}, auth)
        self._take(self._given.fixed_part())
        self._depends_on_caller = self._given.depends_on_caller()
        check_revision(revision)
        if not isinstance(restart, Backoff | None):
            raise TypeError("restart= takes an arbormcp.retry.Backoff.")
        if concurrency is not None:
            _check_count("concurrency", concurrency)
        _check_count("max_connections", max_connections)
        if not isinstance(required, bool):
            raise TypeError("required= takes True or False.")
        if not isinstance(shared, bool | None):
            raise TypeError("shared= takes True or False.")
        if not isinstance(stateless, bool):
            raise TypeError("stateless= takes True or False.")
        if shared and self._depends_on_caller:
            raise ValueError(
                "With shared=True all callers have one connection, so none of its "
                "settings can be a function of the caller."
            )
        is_time = type(idle_timeout) in (int, float) and (idle_timeout or 0) > 0
        if idle_timeout is not None and not is_time:
            raise ValueError("idle_timeout= must be a number of seconds, over 0.")
        self.revision = revision
        self.restart = restart
        self.required = required
        self.concurrency = concurrency
        self.shared = shared
        self.stateless = stateless
        self.idle_timeout = idle_timeout
        self.max_connections = max_connections

    def __repr__(self) -> str:
        return f"<Remote {self._label}>"

    @property
    def _label(self) -> str:
        """The program or the host. Arguments, paths and queries may hold secrets."""
        if self.url is None:
            return os.path.basename(self.command[0])
        return urlsplit(self.url).netloc.rpartition("@")[2]

    async def _settings_for(self, context: object) -> "_Settings":
        """What the functions give for one caller. Raises whatever they raise."""
        words, env, cwd, headers, auth = self._given
        if any(map(callable, words)):
            words = [await _word_for(word, context) for word in words]
        return _Settings(
            tuple(words),
            await values_for(env, context),
            await value_for(cwd, context),
            await values_for(headers, context),
            await value_for(auth, context) or None,
        )

    def _with(self, settings: "_Settings") -> "Remote":
        """A copy for one caller. Raises `ValueError` or `TypeError` for a bad value."""
        remote = copy(self)
        remote._depends_on_caller = False
        remote._take(settings)
        return remote

    def _take(self, settings: "_Settings") -> None:
        self.command = _checked_words(settings.words)
        self.env = _checked_env(settings.env)
        self.cwd: Word | None = settings.cwd
        self.headers: dict[str, str] = {}
        self.auth: httpx.Auth | None = None
        if self.url is not None:
            self._take_credentials(settings.headers, settings.auth)

    def _take_credentials(
        self, headers: Mapping[str, str], auth: "str | httpx.Auth | None"
    ) -> None:
        import httpx

        from arbormcp._http.headers import checked

        for name, value in headers.items():
            if not isinstance(value, str):
                raise TypeError(f"The value of {name} in headers= must be a string.")
        self.headers = checked(headers)
        if auth is None:
            return
        if not isinstance(auth, str | httpx.Auth):
            raise TypeError("`auth=` takes a bearer key, or an httpx.Auth.")
        if "authorization" in self.headers:
            raise ValueError("Give `auth=` or an Authorization header, not both.")
        if isinstance(auth, httpx.Auth):
            self.auth = auth
        elif auth.strip():
            self.headers |= checked({"authorization": f"Bearer {auth.strip()}"})
        else:
            raise ValueError("The key in `auth=` is empty.")


class _Settings(NamedTuple):
    """Those of a `Remote` that may differ for each caller."""

    words: Any
    env: Any
    cwd: Any
    headers: Any
    auth: Any

    def __repr__(self) -> str:
        return "<settings>"  # They hold secrets.

    def depends_on_caller(self) -> bool:
        return any(map(depends_on_caller, (*self.words, *self)))

    def fixed_part(self) -> "_Settings":
        """Without the functions, so that the rest can be checked before any call."""
        return _Settings(
            [word for word in self.words if not callable(word)],
            _fixed_values("env", self.env),
            None if callable(self.cwd) else self.cwd,
            _fixed_values("headers", self.headers),
            None if callable(self.auth) else self.auth,
        )

    def identity(self) -> Hashable:
        """Equal for equal settings. An `httpx.Auth` is compared as an object."""
        env, headers = tuple(self.env.items()), tuple(self.headers.items())
        return self.words, env, self.cwd, headers, self.auth


async def _word_for(word: object, context: object) -> Any:
    """What a person has typed must not become one of the command's options."""
    value = await value_for(word, context)
    if isinstance(word, CallerAccount) and str(value).startswith("-"):
        raise ToolError(
            f"This caller's {word!r} cannot be used, since it begins with '-', as a "
            "flag does. The call did not run."
        )
    return value


def _fixed_values(option: str, given: CallerValues) -> dict[str, Any]:
    if callable(given):
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"{option}= takes a mapping of names to values.")
    return {name: value for name, value in given.items() if not callable(value)}


def _check_count(option: str, count: object) -> None:
    if type(count) is not int or count < 1:
        raise ValueError(f"{option}= must be a whole number, 1 or more.")


def check_revision(revision: str | None) -> None:
    """Raises `ValueError`, which lists the known ones."""
    if revision is not None and revision not in REVISIONS:
        known = ", ".join(REVISIONS)
        raise ValueError(f"Unknown revision {revision!r}. Choose from: {known}.")


def _checked_url(text: str) -> str:
    import httpx

    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:  # Its text can quote a password.
        url = httpx.URL()
    valid_port = (url.port or 0) < 2**16
    if url.scheme not in ("http", "https") or not url.host or not valid_port:
        raise ValueError(
            "Write a URL like https://mcp.example.com/mcp, "
            'or a command as a list, like ["python", "server.py"].'
        )
    return text.strip()


def _checked_program(words: Sequence[Word | OfCaller]) -> Sequence[Word | OfCaller]:
    if not isinstance(words, list | tuple):
        raise TypeError("A server is given by its URL, or by a command as a list.")
    if not words or not _checked_words(words[:1])[0].strip():
        raise ValueError("The command is empty.")
    return tuple(words)


def _checked_words(words: Sequence[Any]) -> tuple[str, ...]:
    # None is refused too: to leave a word out would shift the ones after it.
    if not all(isinstance(word, str | os.PathLike) for word in words):
        raise TypeError("Each word of a command must be a string or a path.")
    command = tuple(os.fspath(word) for word in words)
    if any("\0" in word for word in command):
        raise ValueError("A command cannot hold a NUL character.")
    return command


def _checked_env(env: Mapping[str, str]) -> dict[str, str]:
    checked = {}
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name[1:] or "\0" in name:
            raise ValueError("A name in env= must be a string, without '=' or NUL.")
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"The value of {name} in env= must be a string.")
        checked[name] = os.fspath(value)
        if "\0" in checked[name]:
            raise ValueError(f"The value of {name} in env= holds a NUL character.")
    return checked
