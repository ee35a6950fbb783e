"""`arbormcp login` and `logout`: the sign-in that the other commands use for a URL."""

from argparse import Namespace

import anyio

from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.oauth.browser import BrowserLogin, FreshLogin
from arbormcp._wire.errors import Error

from .options import UsageError
from .session import ask, fetch_listing, remote_at
from .targets import is_url


def log_in(options: Namespace) -> int:
    """Have the user sign in through a browser, and keep the tokens."""
    options.target = _checked(options.url)
    auth = FreshLogin(
        scopes=" ".join(options.scope).replace(",", " ") or None,
        client_id=options.client_id,
        issuer=options.issuer,
        port=options.port,
    )
    ask(options, fetch_listing, auth)
    if not auth.has_signed_in:
        raise Error("The server answered without asking anyone to sign in.")
    print("Signed in.")
    return 0


def log_out(options: Namespace) -> int:
    """Forget the sign-in, and revoke it."""
    try:
        was_signed_in = anyio.run(BrowserLogin().sign_out, _checked(options.url))
    except ConnectionFailed as error:
        raise Error(f"The sign-in was not revoked. {error}") from None
    print("Signed out." if was_signed_in else "There is no sign-in for that URL.")
    return 0


def _checked(url: str) -> str:
    if not is_url(url):
        raise UsageError("Write the URL like https://mcp.example.com/mcp.")
    return str(remote_at(url, None).url)
