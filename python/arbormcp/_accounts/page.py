"""The page on which a person connects, sees, replaces and removes their accounts.

A link's subject is the key of the account that a call has missed. The page shows that
one, those that are needed together with it, and those that the person has. It names no
other, since they may belong to servers that the person may not see.
"""

import time
from urllib.parse import quote

from arbormcp._client.errors import ConnectionFailed
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._log.hidden_characters import without_hidden
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import MAX_SECRET_LENGTH, redact, touch_secrets
from arbormcp._pages.layout import Html, fill, join, page
from arbormcp._pages.messages import (
    BadRequest,
    PageRequest,
    Parameters,
    Response,
    redirect,
    with_query,
)
from arbormcp._wire.principal import Principal

from .declared import SECRET, Declared, Use, uses_in
from .keyring import Account, Keyring
from .sign_in import SignIn, revoke

_TITLE = "Your accounts"
_PAGE = """<h1>{title}</h1>
{notice}
<p>{server} keeps these encrypted, and uses them for your calls alone.</p>
{sections}
<p>To change them later, come back to <a href="{address}">{address}</a>.</p>"""
_SECTION = """<form method="post" action="{action}">
<h2>{title}</h2>
{details}
<input type="hidden" name="account" value="{key}">
{field}
<div class="actions">{buttons}</div>
</form>"""
# A password field, so that it is not shown, and no spelling checker sees it. With
# `autocomplete` off, a browser may still fill in a password that it has saved.
_FIELD = """<input type="password" name="secret" aria-label="{title}"
placeholder="{hint}" autocomplete="one-time-code" required>"""
_BUTTON = '<button name="do" value="connect" class="{style}">{label}</button>'
_REMOVE = Html('<button name="do" value="remove" formnovalidate>Remove</button>')

# What a redirect after a form may ask the page to say.
_NOTICES = {
    "connected": "Connected. You can close this page, and go back to your app.",
    "saved": "Saved. There is more to connect below.",
    "removed": "Removed.",
    "unrevoked": "Removed here. The service did not confirm the end of the sign-in, so "
    "you may want to withdraw it there too.",
}

log = get_logger("arbormcp.auth")


class Visit:
    """One request for the page, by a person whom `Login` has identified."""

    def __init__(
        self,
        run: ServerRun,
        keyring: Keyring,
        name: str,
        visitor: Principal,
        subject: str,
    ) -> None:
        self._run = run
        self._keyring = keyring
        self._name = name
        self._visitor = visitor
        self._owner = visitor.id
        self._subject = subject
        self._uses = list(uses_in(run.node))
        self._declared: dict[str, tuple[Declared, Use]] = {}
        for use in self._uses:
            for account in use.accounts:
                self._declared.setdefault(account._key, (account, use))

    async def answer(self, request: PageRequest) -> Response:
        try:
            if request.method == "POST":
                return await self._act(request.form())
            if not request.path.endswith(f"/pages/{self._name}"):
                return await self._come_back(request)
        except BadRequest as error:
            return await self._show(str(error), error.status)
        except ConnectionFailed as error:
            log.warning("A person could not connect an account. %s", error)
            return await self._show(f"Nothing was connected. {redact(str(error))}", 502)
        return await self._show(_NOTICES.get(request.query().get("done"), ""))

    # Acting

    async def _act(self, form: Parameters) -> Response:
        key, accounts = form.require("account"), await self._keyring.read(self._owner)
        if form.require("do") == "remove":
            return await self._remove(key)
        if key not in self._keys(accounts) or not self._can_connect(key):
            raise BadRequest("That cannot be connected here. Open the link again.")
        if key.startswith(SECRET):
            secret = _cleaned(form.get("secret"))
            touch_secrets([secret])
            return await self._save(key, Account(title=self._title(key), secret=secret))
        name = self._run.options.title or self._run.options.name
        return redirect(await self._sign_in(key).begin(name, accounts.get(key)))

    async def _come_back(self, request: PageRequest) -> Response:
        """From a server's issuer."""
        for key, (login, use) in self._declared.items():
            if login._sign_in and request.path.endswith(f"/{self._name}/{use.name}"):
                self._subject = key
                break
        else:
            raise BadRequest("There is no such server here.", 404)
        outcome = await self._sign_in(key).finish(request.query())
        if isinstance(outcome, str):
            return redirect(outcome)
        url = login._sign_in.url
        return await self._save(key, Account(title=use.name, grant=outcome, server=url))

    async def _save(self, key: str, account: Account) -> Response:
        async with self._keyring.editing(self._owner) as accounts:
            accounts[key] = account
        is_whole = all(one in accounts for one in self._wanted())
        return self._done("connected" if is_whole else "saved")

    async def _remove(self, key: str) -> Response:
        async with self._keyring.editing(self._owner) as accounts:
            account = accounts.pop(key, None)
        if account is None or account.grant is None:
            return self._done("removed")
        options = self._declared[key][0]._sign_in if key in self._declared else None
        is_over = await revoke(account, options) or account.has_ended
        return self._done("removed" if is_over else "unrevoked")

    def _sign_in(self, key: str) -> SignIn:
        login, use = self._declared[key]
        assert use.remote is not None
        page = self._run.services.signed_in_pages.url(self._name)
        back = f"{page}/{quote(use.name, safe='')}"
        return SignIn(self._keyring.vault, self._owner, login, use.remote, back)

    def _done(self, notice: str) -> Response:
        """A redirect, so that reloading the page sends no form again."""
        return redirect(with_query(self._address(), {"done": notice}))

    # Showing

    async def _show(self, notice: str, status: int = 200) -> Response:
        accounts = await self._keyring.read(self._owner)
        sections = [
            self._section(key, accounts.get(key)) for key in self._keys(accounts)
        ]
        nothing = Html("<p>You have none. Your app gives a link when it needs one.</p>")
        template = '<p role="status"><strong>{text}</strong></p>'
        if status != 200:
            template = '<p role="alert" class="warning">{text}</p>'
        content = fill(
            _PAGE,
            title=_TITLE,
            notice=fill(template, text=notice) if notice else "",
            server=self._run.options.title or self._run.options.name,
            address=self._keyring.page,
            sections=join(sections or [nothing]),
        )
        return page(_TITLE, content, status)

    def _section(self, key: str, account: Account | None) -> Html:
        title, field, buttons = self._title(key, account), Html(), []
        details = [_state_of(account)]
        declared, _ = self._declared.get(key, (None, None))
        if declared is not None and declared._sign_in is not None:
            details.insert(0, f"Your own sign-in to {declared._title}.")
        elif declared is not None and declared._description:
            details.insert(0, declared._description)
        if key.startswith(SECRET):
            hint = "Paste it here" if account is None else "Paste a new one"
            field = fill(_FIELD, title=title, hint=hint)
            label = "Save" if account is None else "Replace"
        else:
            label = "Sign in" if account is None else "Sign in again"
        if self._can_connect(key):
            is_needed = account is None or account.has_ended or account.lacks
            style = "primary" if is_needed else ""
            buttons.append(fill(_BUTTON, label=label, style=style))
        else:
            details.append("This server does not use it.")
        return fill(
            _SECTION,
            action=self._address(),
            title=title,
            details=join(fill("<p>{text}</p>", text=one) for one in details),
            key=key,
            field=field,
            buttons=join(buttons if account is None else [*buttons, _REMOVE]),
        )

    def _address(self) -> str:
        pages = self._run.services.signed_in_pages
        if self._subject:
            return str(pages.link(self._visitor, self._name, self._subject))
        return str(pages.url(self._name))

    def _wanted(self) -> list[str]:
        """The subject, and what every use of it needs as well."""
        needs = [[one._key for one in use.accounts] for use in self._uses]
        first, *rest = [keys for keys in needs if self._subject in keys] or [[]]
        along = [key for key in first if all(key in keys for keys in rest)]
        return [key for key in (self._subject, *along) if self._can_connect(key)]

    def _keys(self, accounts: dict[str, Account]) -> list[str]:
        return list(dict.fromkeys([*self._wanted(), *accounts]))

    def _can_connect(self, key: str) -> bool:
        return key.startswith(SECRET) or key in self._declared

    def _title(self, key: str, account: Account | None = None) -> str:
        if key.startswith(SECRET):
            return key.removeprefix(SECRET)
        if key in self._declared or account is None:
            return self._declared[key][1].name
        return account.title


def _state_of(account: Account | None) -> str:
    if account is None:
        return "Not connected."
    if account.has_ended:
        return "The sign-in has ended."
    if account.lacks:
        return f"It asks for more permissions: {', '.join(account.lacks)}."
    when = time.strftime("%Y-%m-%d %H:%M", time.gmtime(account.connected_at))
    return f"Connected {when} UTC."


def _cleaned(pasted: str) -> str:
    """Raises `BadRequest`, which never quotes it."""
    # Copying from a page brings hidden characters along. A control one is a mistake.
    kept = (one for one in pasted if one.isascii() or without_hidden(one))
    secret = "".join(kept).strip()
    if not secret:
        raise BadRequest("Nothing was saved, since the field was empty.")
    if len(secret) > MAX_SECRET_LENGTH:
        raise BadRequest(
            f"Nothing was saved. It may have {MAX_SECRET_LENGTH:,} characters at most."
        )
    if not secret.isprintable():
        raise BadRequest(
            "Nothing was saved, since it has a line break or an invisible character "
            "inside. Copy it again, as one line."
        )
    return secret
