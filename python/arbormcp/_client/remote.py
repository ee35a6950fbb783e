"""Where another MCP server is, and what may be sent to it."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from arbormcp._support.retry import Backoff
from arbormcp._wire.revisions import REVISIONS

if TYPE_CHECKING:
    import httpx

Word = str | os.PathLike[str]


class Remote:
    """A server to start as a child process, or to reach at a URL.

    It holds no connection: give it to `Client` or to `Server.mount`. Raises
    `ValueError` or `TypeError` for an option that does not suit the target.

    Args:
        target: A URL; or a command as a list of words, which runs without a shell.
        env: The child's variables. It inherits only `PATH`, `HOME` and the like.
        cwd: The child's working directory.
        headers: Sent with every request, and only to the URL's origin.
        auth: A bearer key, or an `httpx.Auth` such as `BrowserLogin`.
        revision: The protocol revision to speak. With none, the newest in common.
        restart: When mounted, the delays between attempts to reconnect.
        required: When mounted, whether start-up fails if this server is down.
        concurrency: The most calls that are open at once. The rest wait their turn.
    """

    def __init__(
        self,
        target: str | Sequence[Word],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Word | None = None,
        headers: Mapping[str, str] | None = None,
        auth: "str | httpx.Auth | None" = None,
        revision: str | None = None,
        restart: Backoff | None = None,
        required: bool = False,
        concurrency: int | None = None,
    ) -> None:
        self.url: str | None = None
        self.command: tuple[str, ...] = ()
        self.env = _checked_env(env or {})
        self.cwd = cwd
        self.headers: dict[str, str] = {}
        self.auth: httpx.Auth | None = None
        if isinstance(target, str):
            self.url = _checked_url(target)
            if env or cwd is not None:
                raise ValueError("env= and cwd= go with a command, not with a URL.")
            self._take_credentials(headers, auth)
        else:
            self.command = _checked_command(target)
            if headers or auth is not None:
                raise ValueError(
                    "headers= and auth= go with a URL. Give a command its keys in env=."
                )
        check_revision(revision)
        if not isinstance(restart, Backoff | None):
            raise TypeError("restart= takes an arbormcp.retry.Backoff.")
        is_count = isinstance(concurrency, int) and concurrency >= 1
        if concurrency is not None and not is_count:
            raise ValueError("concurrency= must be a whole number, 1 or more.")
        self.revision = revision
        self.restart = restart
        self.required = required
        self.concurrency = concurrency

    def __repr__(self) -> str:
        return f"<Remote {self._label}>"

    @property
    def _label(self) -> str:
        """The program or the host. Arguments, paths and queries may hold secrets."""
        if self.url is None:
            return os.path.basename(self.command[0])
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def _take_credentials(
        self, headers: Mapping[str, str] | None, auth: "str | httpx.Auth | None"
    ) -> None:
        import httpx

        from arbormcp._http.headers import checked

        self.headers = checked(headers)
        if auth is None:
            return
        if not isinstance(auth, str | httpx.Auth):
            raise TypeError("auth= takes a bearer key, or an httpx.Auth.")
        if "authorization" in self.headers:
            raise ValueError("Give auth= or an Authorization header, not both.")
        if isinstance(auth, httpx.Auth):
            self.auth = auth
        elif auth.strip():
            self.headers |= checked({"authorization": f"Bearer {auth.strip()}"})
        else:
            raise ValueError("The key in auth= is empty.")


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


def _checked_command(words: Sequence[Word]) -> tuple[str, ...]:
    if not isinstance(words, list | tuple):
        raise TypeError("A server is given by its URL, or by a command as a list.")
    if not all(isinstance(word, str | os.PathLike) for word in words):
        raise TypeError("Each word of a command must be a string or a path.")
    command = tuple(os.fspath(word) for word in words)
    if not command or not command[0].strip():
        raise ValueError("The command is empty.")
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
