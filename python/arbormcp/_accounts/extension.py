"""Gives a request the caller's account, or the link with which to connect it."""

from collections.abc import Awaitable
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import anyio

from arbormcp._core.call.asking import opens_pages
from arbormcp._core.call.context import Context
from arbormcp._core.methods.extension import Extension
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._support.accounts import CONNECT_ACCOUNT_SECONDS, Term, gathered_terms
from arbormcp._support.caller_values import NotConnected
from arbormcp._wire.errors import ToolError
from arbormcp._wire.principal import Principal

from .declared import NEEDS_LOGIN, NEEDS_STORE, Declared

if TYPE_CHECKING:  # These need the oauth extra, which is there if a `Login` is.
    from arbormcp._pages.messages import PageRequest, Response

    from .keyring import Account, Keyring
    from .sign_in import PersonsBearer

PAGE_NAME = "accounts"  # It is part of each link, and of redirect URIs.


class Accounts(Extension):
    """The connected accounts of one run. It is also the handler of their page."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run
        self._pages = run.services.signed_in_pages
        self._pages.handlers[PAGE_NAME] = self
        self._bearers: WeakValueDictionary[Term, PersonsBearer] = WeakValueDictionary()
        self.topics = {"account_changed": self._on_change}

    @staticmethod
    def of(ctx: Context[Any], wanted: Declared) -> "Accounts":
        """Raises `ToolError` if this caller could never connect `wanted`."""
        services = ctx._call.services
        accounts = services.signed_in_pages.handlers.get(PAGE_NAME)
        if services.signed_in_pages.host is None:
            problem = NEEDS_LOGIN
        elif not services.store.shared:
            problem = NEEDS_STORE
        elif not services.signed_in_pages.can_identify(ctx.principal):
            problem = "needs a person who has signed in, and this caller is none."
        elif not isinstance(accounts, Accounts):
            problem = "must be imported before the server starts."
        else:
            return accounts
        raise ToolError(f"{wanted!r} {problem} The call did not run.")

    async def require(
        self, ctx: Context[Any], wanted: Declared
    ) -> "tuple[Account, Term]":
        """Raises `NotConnected`, or a `Refusal` if the store is down."""
        assert ctx.principal is not None
        keyring, owner, terms = self._keyring, ctx.principal.id, gathered_terms.get()
        found = await keyring.find(owner, wanted._key)
        if found is None and terms is None and opens_pages(ctx._call):
            missing = self._missing(ctx.principal, wanted)
            await ctx.elicit_url(missing.message, missing.url)
            # The answer says that the page was opened, and not that it is finished.
            with anyio.move_on_after(CONNECT_ACCOUNT_SECONDS):
                # `find` does not wait after its last look, so no change is missed.
                while (found := await keyring.find(owner, wanted._key)) is None:
                    await keyring.changed.wait()
        if found is None:
            raise self._missing(ctx.principal, wanted)
        if terms is not None:
            terms.append(found[1])
        return found

    async def bearer(self, ctx: Context[Any], login: Declared) -> "PersonsBearer":
        """The same one throughout a term, so that the caller keeps its connection."""
        from .sign_in import PersonsBearer

        assert ctx.principal is not None
        account, term = await self.require(ctx, login)
        bearer = self._bearers.get(term)
        if bearer is None:
            bearer = self._bearers[term] = PersonsBearer(
                self._keyring, ctx.principal.id, login, account
            )
        # Before anything is sent, so that a sign-in which has run out gives a link.
        if not await bearer.is_usable():
            raise self._missing(ctx.principal, login)
        return bearer

    def __call__(
        self, request: "PageRequest", visitor: Principal, subject: str
    ) -> "Awaitable[Response]":
        from .page import Visit

        visit = Visit(self._run, self._keyring, PAGE_NAME, visitor, subject)
        return visit.answer(request)

    async def resync(self) -> None:
        if self._pages.host is not None:
            await self._keyring.resync()

    @cached_property
    def _keyring(self) -> "Keyring":
        from .keyring import Keyring

        return Keyring(self._run, str(self._pages.url(PAGE_NAME)))

    def _on_change(self, owner: str, key: str) -> None:
        if self._pages.host is not None:
            self._keyring.forget(owner, key)

    def _missing(self, person: Principal, wanted: Declared) -> NotConnected:
        message = f"This needs the user's own {wanted._title}, entered on a page."
        if wanted._sign_in is not None:
            message = f"This needs the user to sign in to {wanted._title}."
        link = self._pages.link(person, PAGE_NAME, wanted._key)
        return NotConnected(message, str(link))
