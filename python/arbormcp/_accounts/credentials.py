"""`CallerSecret` and `CallerLogin`."""

import re
from collections.abc import Iterable
from copy import copy
from typing import TYPE_CHECKING, Any, Self, final
from urllib.parse import urlsplit

from msgspec.structs import replace

from arbormcp._auth.keys import mask_while_alive
from arbormcp._auth.urls import is_secure
from arbormcp._core.call.context import Context
from arbormcp._log.redaction import touch_secrets
from arbormcp._support.signing import digest
from arbormcp._wire.errors import ToolError

from .declared import NEEDS_REMOTE, SECRET, Declared, SignInOptions
from .extension import Accounts

if TYPE_CHECKING:
    import httpx

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")


@final
class CallerSecret(Declared):
    """A secret that each person enters once, on a page of this server's.

    It is an async function of the `Context`, and gives the caller's value. Use it for a
    value of a `Remote` or of `from_openapi`, or as a dependency. A caller who has not
    entered it gets a link. It needs `Login` and `MCP_STORE_URL`.

    Args:
        name: Such as `GITHUB_TOKEN`. All secrets of one name have the same value.
        description: Tells the person what to enter, and where to get it.
    """

    def __init__(self, name: str, *, description: str | None = None) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name.strip()):
            # It is not quoted, since it may be the secret itself.
            raise ValueError(
                'CallerSecret takes a name such as "GITHUB_TOKEN", of up to 64 '
                "letters, digits, '_', '-' and '.'."
            )
        self._title = name.strip()
        self._key = SECRET + self._title
        self._description = _text("description", description)

    def __repr__(self) -> str:
        return f"CallerSecret({self._title!r})"

    async def __call__(self, ctx: Context[Any]) -> str:
        """The caller's value. Raises `ToolError` if there is none.

        In a handler it may ask the user to open the page, as `ctx.elicit_url` does.
        """
        account, _ = await Accounts.of(ctx, self).require(ctx, self)
        touch_secrets([account.secret])
        return account.secret


@final
class CallerLogin(Declared):
    """An `auth=` with which each person signs in to a mounted server themselves.

    A caller who has not done so gets a link. Their tokens are kept in the store, and
    renewed without them. It needs `Login` and `MCP_STORE_URL`.

    Args:
        scopes: What to ask for. With none, what the server says that it needs.
        client_id: For a client that is registered already, with its `client_secret`.
            Its redirect URI is this server's `/oauth/pages/accounts/NAMESPACE`. With
            none, this server registers itself.
        issuer: The only authorization server to use. A `client_secret` needs it, unless
            that is at the server's own origin.
    """

    _sign_in: SignInOptions

    def __init__(
        self,
        *,
        scopes: Iterable[str] | None = None,
        client_id: str | None = None,
        client_secret: str | None = None,
        issuer: str | None = None,
    ) -> None:
        if isinstance(scopes, str):
            scopes = scopes.split()
        options = self._sign_in = SignInOptions(
            None if scopes is None else tuple(sorted(scopes)),
            _text("client_id", client_id),
            _text("client_secret", client_secret),
            _text("issuer", issuer),
        )
        if options.client_secret and not options.client_id:
            raise ValueError("`client_secret=` needs client_id=.")
        if options.issuer and not is_secure(options.issuer):
            raise ValueError("issuer= must be an https:// URL.")
        self._key = self._title = ""

    def __repr__(self) -> str:
        return "CallerLogin()"

    def _for_server(self, url: str | None) -> Self:
        if url is None:
            return self
        if not is_secure(url):
            raise ValueError(
                "CallerLogin() needs an https:// URL, since people's tokens go there. "
                "http:// is only for loopback."
            )
        bound = copy(self)
        options = bound._sign_in = replace(self._sign_in, url=url)
        # A token is never sent to another URL, or used for what it was not given for.
        bound._key = "server:" + digest(
            [url, options.scopes, options.client_id, options.issuer]
        )
        bound._title = urlsplit(url).netloc.rpartition("@")[2]
        if options.client_secret:
            mask_while_alive(bound, options.client_secret)
        return bound

    async def __call__(self, ctx: Context[Any]) -> "httpx.Auth":
        """What signs the caller's requests. Raises `ToolError` without a sign-in."""
        if not self._sign_in.url:
            raise ToolError(f"{self!r} {NEEDS_REMOTE}")
        return await Accounts.of(ctx, self).bearer(ctx, self)


def _text(option: str, given: object) -> str | None:
    if not isinstance(given, str | None):
        raise TypeError(f"{option}= takes a string.")
    return (given or "").strip() or None
