"""Finds the accounts that a server asks for, and checks that it can keep them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from arbormcp._client.remote import Remote
from arbormcp._declare.injection import Dependency, Provider
from arbormcp._declare.node import ServerNode
from arbormcp._support.accounts import CallerAccount, accounts_in
from arbormcp._wire.errors import StartupError

SECRET = "secret:"  # Begins the key of a `CallerSecret`. Its name follows.

NEEDS_LOGIN = (
    "needs Login, over HTTP, to know who opens its page. Give HTTPConfig a Login, or "
    "set the MCP_LOGIN_* variables."
)
NEEDS_STORE = (
    "needs a store that outlasts the process, or a restart would lose what people "
    "have connected. Set MCP_STORE_URL to sqlite:///FILE, or to a Redis."
)
NEEDS_REMOTE = "goes only in the `auth=` of a Remote that has a URL."


class SignInOptions(Struct, frozen=True):
    """The arguments of a `CallerLogin`, and its server."""

    scopes: tuple[str, ...] | None
    client_id: str | None
    client_secret: str | None
    issuer: str | None
    url: str = ""

    def __repr__(self) -> str:
        return "<SignInOptions>"


class Declared(CallerAccount):
    """What a `CallerSecret` and a `CallerLogin` have in common."""

    _key: str  # In a person's record, and in links.
    _title: str
    _description: str | None = None
    _sign_in: SignInOptions | None = None


class Use(NamedTuple):
    """The accounts that one mounted server or one definition needs together."""

    name: str
    accounts: list[Declared]
    remote: Remote | None = None


def uses_in(root: ServerNode) -> Iterator[Use]:
    """It misses an account that a user's own function calls."""
    for node in root.family():
        for mount in node.remotes:
            remote = mount.child
            assert isinstance(remote, Remote)
            if accounts := _declared(remote._given):
                yield Use(mount.name, accounts, remote)
    for definition in root.registry.all():
        providers = _functions(definition.arguments.providers.values())
        if accounts := _declared((definition.function, *providers)):
            yield Use(definition.name, accounts)


def check_start(root: ServerNode, *, has_login: bool, has_store: bool) -> None:
    """Raises `StartupError` if nobody could connect an account, or it would be lost."""
    for use in uses_in(root):
        for account in use.accounts:
            subject = f"{account!r}, which {use.name!r} uses,"
            if account._sign_in is not None and not account._sign_in.url:
                raise StartupError(f"{subject} {NEEDS_REMOTE}")
            if not has_login:
                raise StartupError(f"{subject} {NEEDS_LOGIN}")
            if not has_store:
                raise StartupError(f"{subject} {NEEDS_STORE}")


def _declared(settings: object) -> list[Declared]:
    return [one for one in accounts_in(settings) if isinstance(one, Declared)]


def _functions(providers: Iterable[Provider]) -> Iterator[object]:
    for provider in providers:
        if isinstance(provider, Dependency):
            yield provider.function
            yield from _functions(provider.needs.values())
