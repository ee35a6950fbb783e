"""The seam through which a feature shows a page to one person, over HTTP."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol

from arbormcp._wire.principal import Principal

if TYPE_CHECKING:
    from .messages import PageRequest, Response

PageHandler = Callable[["PageRequest", Principal, str], Awaitable["Response"]]
"""Answers a GET or a POST, given the visitor and the `subject` of their link.

The visitor has signed in at the identity provider in this browser, `allow=` admits
them, and a POST comes from our own page. With a subject, they are also the very person
whom the link was made for. With an empty one they may be anyone who is admitted. The
principal has only an id. A `BadRequest` is shown as a page. The paths below a page's
own are its handler's too.
"""


class PageHost(Protocol):
    """What identifies the person at a browser. `Login` is one."""

    def url(self, name: str) -> str: ...

    def can_identify(self, principal: Principal) -> bool: ...

    def link(self, principal: Principal, name: str, subject: str) -> str: ...


class SignedInPages:
    """The pages of one run, by name. Each worker adds its handlers when it starts."""

    def __init__(self) -> None:
        self.handlers: dict[str, PageHandler] = {}
        self.form_seconds: dict[str, float] = {}
        """How long a page's form may be sent after it was shown, if it says so."""
        self.host: PageHost | None = None  # set once HTTP is served with a `Login`

    def url(self, name: str) -> str | None:
        """A page's own address, which anyone who is admitted can open."""
        return self.host.url(name) if self.host else None

    def can_identify(self, principal: Principal | None) -> bool:
        """Whether they can sign in with a browser. The holder of an API key cannot."""
        if self.host is None or principal is None:
            return False
        return self.host.can_identify(principal)

    def link(self, principal: Principal | None, name: str, subject: str) -> str | None:
        """An address that only this person can open, and that grants nothing itself.

        None unless `can_identify`. It works on every worker, and does not expire.
        `subject` can be read from it.
        """
        if self.host and principal and self.host.can_identify(principal):
            return self.host.link(principal, name, subject)
        return None
