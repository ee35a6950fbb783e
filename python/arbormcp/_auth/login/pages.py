"""The pages that a person sees. All that is put into them is escaped as text."""

from base64 import b64encode
from collections.abc import Collection
from hashlib import sha256
from html import escape
from urllib.parse import urlsplit

from msgspec import Struct

from .clients import RegisteredClient, is_on_this_device
from .web import OAuthError, Response

_STYLE = """
:root { color-scheme: light dark; }
body { font: 1rem/1.5 system-ui, sans-serif; margin: 0; overflow-wrap: anywhere; }
main { max-width: 30rem; margin: 0 auto; padding: 1.5rem 1.25rem; }
h1 { font-size: 1.35rem; line-height: 1.3; overflow: hidden; }
h2 { font-size: 1rem; margin: 1.25rem 0 0.25rem; }
p, ul { margin: 0.25rem 0; }
ul { padding-left: 1.25rem; }
code { font: 0.9rem ui-monospace, monospace; }
.warning { border-left: 4px solid #c77700; padding-left: 0.75rem; margin: 0.75rem 0; }
form { display: flex; gap: 0.75rem; margin: 1.5rem 0 0.75rem; }
button { flex: 1; font: inherit; padding: 0.75rem; border-radius: 0.4rem;
  border: 1px solid #767676; background: none; color: inherit; cursor: pointer; }
button[value=allow] { background: #1a5fb4; border-color: #1a5fb4; color: #fff; }
"""
_STYLE_HASH = b64encode(sha256(_STYLE.encode()).digest()).decode()
# No `form-action`: browsers apply it to every redirect that follows the form, and a
# provider may redirect anywhere.
_HEADERS = {
    "content-type": "text/html; charset=utf-8",
    "content-security-policy": (
        f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
}

_DOCUMENT = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
<main>{content}</main>
</html>
"""
_CONSENT = """
<h1>Let “<bdi>{client}</bdi>” use <bdi>{server}</bdi> as you?</h1>
<p>{provenance}</p>
<h2>You will return to {destination}</h2>
<p><code>{redirect_uri}</code></p>
{warning}
<h2>At <bdi>{server}</bdi>, it asks for</h2>
{scopes}
<h2>At {provider}, this server asks for</h2>
{upstream_scopes}
<form method="post" action="{action}">
<input type="hidden" name="request" value="{ticket}">
<button name="decision" value="deny">Deny</button>
<button name="decision" value="allow">Allow</button>
</form>
<p>Allow only if you have just started this yourself.
You sign in at {provider} next.</p>
"""
_LOCAL_WARNING = (
    '<p class="warning">Any program on this device could be at that address, under '
    "any name.</p>"
)


class Html(str):
    """Markup of our own, which is not escaped again."""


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
    content = _fill(
        _CONSENT,
        client=consent.client.name,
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
    return _page(200, f"Sign in to {consent.server}", content)


def error_page(error: OAuthError, way_back: str = "") -> Response:
    """`way_back` is a URL of the client's, which the person may choose to follow."""
    template = "<h1>Sign-in did not finish</h1><p>{text}</p><p><code>{code}</code></p>"
    if way_back:
        template += '<p><a href="{way_back}">Return to {host}</a></p>'
    content = _fill(
        template,
        text=str(error),
        code=error.code,
        way_back=way_back,
        host=urlsplit(way_back).netloc,
    )
    return _page(error.status, "Sign-in did not finish", content)


def _provenance(client: RegisteredClient) -> Html:
    if client.publisher is None:
        return Html("The app chose this name itself. Nobody has checked it.")
    template = "The app's name comes from <strong>{host}</strong>."
    return _fill(template, host=client.publisher)


def _list(scopes: Collection[str], otherwise: str) -> Html:
    if not scopes:
        return _fill("<p>{text}</p>", text=otherwise)
    rows = [_fill("<li><code>{scope}</code></li>", scope=scope) for scope in scopes]
    return Html(f"<ul>{''.join(rows)}</ul>")


def _page(status: int, title: str, content: Html) -> Response:
    document = _fill(_DOCUMENT, title=title, style=Html(_STYLE), content=content)
    return Response(status, _HEADERS, document.encode())


def _fill(template: str, **values: str) -> Html:
    for name, value in values.items():
        if not isinstance(value, Html):
            values[name] = escape(value)
    return Html(template.format_map(values))
