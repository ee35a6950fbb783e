"""The one layout of our pages: it fits a phone, loads nothing, and cannot be framed.

Build markup with `fill` and `join`, which escape all that is not `Html` already. Pages
have no scripts. The style has classes for a row of buttons (`actions`), the button
that goes ahead (`primary`), a `warning`, text that keeps its line breaks (`text`), a
`box` around details, and the label of one checkbox among several (`choice`).
"""

from base64 import b64encode
from collections.abc import Iterable
from hashlib import sha256
from html import escape

from arbormcp._log.hidden_characters import without_hidden

from .messages import Response

_STYLE = """
:root { color-scheme: light dark; }
body { font: 1rem/1.5 system-ui, sans-serif; margin: 0; overflow-wrap: anywhere; }
main { max-width: 30rem; margin: 0 auto; padding: 1.5rem 1.25rem; }
h1 { font-size: 1.35rem; line-height: 1.3; overflow: hidden; }
h2, dt, label, legend { font-size: 1rem; font-weight: bold; margin: 1.25rem 0 0.25rem; }
p, ul, dd { margin: 0.5rem 0; }
ul { padding-left: 1.25rem; }
code, pre { font: 0.9rem ui-monospace, monospace; }
pre, .text { white-space: pre-wrap; }
label { display: block; }
fieldset { border: 0; margin: 1.25rem 0 0; padding: 0; min-width: 0; }
legend { margin: 0; padding: 0; }
.box { border: 1px solid #767676; border-radius: 0.4rem; padding: 0 0.75rem; }
.box dl, .box dt { margin: 0.75rem 0 0; }
.box dd { margin: 0 0 0.75rem; }
.choice { font-weight: normal; margin: 0; padding: 0.5rem 0; }
[type=checkbox] { width: 1.25rem; height: 1.25rem; margin: 0 0.5rem 0 0;
  vertical-align: text-bottom; }
input, select, textarea { font: inherit; box-sizing: border-box; padding: 0.5rem; }
input:not([type=checkbox], [type=radio]), select, textarea { width: 100%; }
.warning { border-left: 4px solid #c77700; padding-left: 0.75rem; margin: 0.75rem 0; }
.actions { display: flex; flex-wrap: wrap; gap: 0.75rem; margin: 1.5rem 0 0.75rem; }
button, .actions a { flex: 1 1 auto; font: inherit; padding: 0.75rem; cursor: pointer;
  border: 1px solid #767676; border-radius: 0.4rem; background: none; color: inherit;
  text-align: center; text-decoration: none; }
.primary, .actions .primary { background: #1a5fb4; border-color: #1a5fb4; color: #fff; }
"""
_STYLE_HASH = b64encode(sha256(_STYLE.encode()).digest()).decode()
# No `form-action`: browsers apply it to every redirect that follows the form, and an
# identity provider may redirect anywhere.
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


class Html(str):
    """Markup of our own, which is not escaped again."""


def fill(template: str, /, **values: str) -> Html:
    """A template of ours, with each `{name}` filled in. Quote those in attributes."""
    return Html(template.format_map({name: join([values[name]]) for name in values}))


def join(parts: Iterable[str]) -> Html:
    """Pieces of markup and of text, one after another."""
    return Html("".join(one if isinstance(one, Html) else escape(one) for one in parts))


def page(title: str, content: Html, status: int = 200) -> Response:
    """A whole page around `content`."""
    document = fill(_DOCUMENT, title=title, style=Html(_STYLE), content=content)
    return Response(status, _HEADERS, document.encode(errors="replace"))


def notice(title: str, *paragraphs: str, status: int = 200) -> Response:
    """A page of a heading and some text. `Html` goes in as it is."""
    body = [
        one if isinstance(one, Html) else fill("<p>{text}</p>", text=one)
        for one in paragraphs
    ]
    return page(title, join([fill("<h1>{title}</h1>", title=title), *body]), status)


def one_line(text: str, limit: int) -> str:
    """A stranger's name for something, without characters that hide or reorder text.

    It is empty if nothing would show, and ends in an ellipsis if it was cut.
    """
    # White space first, since some of it is hidden and still parts two words.
    shown = " ".join(without_hidden(" ".join(text.split())).split())
    if len(shown) > limit:
        return shown[: limit - 1] + "…"
    return shown
