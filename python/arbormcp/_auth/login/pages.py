"""The pages that a person sees while signing in."""

from collections.abc import Collection
from urllib.parse import urlsplit

from msgspec import Struct

from arbormcp._pages.layout import Html, fill, join, notice, one_line, page
from arbormcp._pages.messages import Response

from .clients import UNNAMED, RegisteredClient, is_on_this_device
from .records import Failure, Identity
from .web import OAuthError

_CONSENT = """
<h1>Let {client} use <bdi>{server}</bdi> as you?</h1>
<p>{provenance}</p>
<h2>You will return to {destination}</h2>
<p><code>{redirect_uri}</code></p>
{warning}
<h2>At <bdi>{server}</bdi>, it asks for</h2>
{scopes}
<h2>At {provider}, this server asks for</h2>
{upstream_scopes}
<form class="actions" method="post" action="{action}">
<input type="hidden" name="request" value="{ticket}">
<button name="decision" value="deny">Deny</button>
<button name="decision" value="allow" class="primary">Allow</button>
</form>
<p>Allow only if you have just started this yourself.
You sign in at {provider} next.</p>
"""
_STATUSES = {"server_error": 500, "temporarily_unavailable": 503}
_LOCAL_WARNING = (
    '<p class="warning">Any program on this device could be at that address, under '
    "any name.</p>"
)


class Consent(Struct, frozen=True):
    """What a person is asked to agree to."""

    client: RegisteredClient
    redirect_uri: str
    server: str
    scopes: Collection[str]  # none means all that the person has
    provider: str
    upstream_scopes: Collection[str]


def consent_page(consent: Consent, action: str, ticket: str) -> Response:
    """The question, with a form that posts `ticket` and the decision to `action`."""
    destination, warning = urlsplit(consent.redirect_uri).netloc, ""
    if is_on_this_device(consent.redirect_uri):
        destination, warning = "a program on this device", _LOCAL_WARNING
    content = fill(
        _CONSENT,
        client=_name(consent.client),
        server=consent.server,
        provenance=_provenance(consent.client),
        destination=destination,
        redirect_uri=consent.redirect_uri,
        warning=Html(warning),
        scopes=_list(consent.scopes, "All that you may do there."),
        provider=consent.provider,
        upstream_scopes=_list(consent.upstream_scopes, "Your public profile."),
        action=action,
        ticket=ticket,
    )
    return page(f"Sign in to {consent.server}", content)


def error_page(error: OAuthError, way_back: str = "") -> Response:
    """`way_back` is a URL of the client's, which the person may choose to follow."""
    code = fill("<p><code>{code}</code></p>", code=error.code)
    actions = _actions(_return_link(way_back))
    title = "Sign-in did not finish"
    return notice(title, str(error), code, actions, status=error.status)


def failure_page(failure: Failure, retry: str, way_back: str) -> Response:
    """Why the trip to the provider failed. The client waits for the person."""
    label = "Use another account" if failure.is_of_the_account else "Try again"
    links = [_link(retry, label, "primary"), _return_link(way_back)]
    if failure.code == "server_error":  # Only the operator can help.
        del links[0]
    status = _STATUSES.get(failure.code, 403)
    return notice(failure.title, failure.description, _actions(*links), status=status)


def wrong_account_page(account: str, switch: str) -> Response:
    """For someone who opens a link that was made for another, or has been altered."""
    return notice(
        "This link is not for this account",
        f"You are signed in as {account}. The link opens only for the person whose app "
        "was given it, and only if it was copied whole.",
        _actions(_link(switch, "Use another account", "primary")),
        status=403,
    )


def account_name(identity: Identity) -> str:
    """What a person would know their account by. It is for showing, never for rules."""
    for claim in ("email", "preferred_username", "login", "name", "sub"):
        value = identity.claims.get(claim)
        if isinstance(value, str) and (name := one_line(value, 100)):
            return name
    return identity.id


def _name(client: RegisteredClient) -> str:
    return fill("“<bdi>{name}</bdi>”", name=client.name) if client.name else UNNAMED


def _provenance(client: RegisteredClient) -> Html:
    if client.publisher is not None:
        template = "The app's name comes from <strong>{host}</strong>."
        return fill(template, host=client.publisher)
    if client.name:
        return Html("The app chose this name itself. Nobody has checked it.")
    return Html("The app gave no name. Nobody has checked what it is.")


def _list(scopes: Collection[str], otherwise: str) -> Html:
    if not scopes:
        return fill("<p>{text}</p>", text=otherwise)
    rows = [fill("<li><code>{scope}</code></li>", scope=scope) for scope in scopes]
    return fill("<ul>{rows}</ul>", rows=join(rows))


def _return_link(way_back: str) -> Html:
    if not way_back:
        return Html()
    place = "the app" if is_on_this_device(way_back) else urlsplit(way_back).netloc
    return _link(way_back, f"Return to {place}")


def _link(url: str, label: str, style: str = "") -> Html:
    template = '<a class="{style}" href="{url}">{label}</a>'
    return fill(template, style=style, url=url, label=label)


def _actions(*links: Html) -> Html:
    return fill('<p class="actions">{links}</p>', links=join(links))
