"""Decides when two spellings of a URI are one URI, and when they only look alike."""

import re
import unicodedata
from decimal import Decimal
from string import ascii_letters, digits
from urllib.parse import parse_qsl, quote, unquote

MAX_URI_LENGTH = 64 * 1024

# Of a template's variables.
Values = dict[str, str | list[str]]

SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:")

_UNRESERVED = frozenset(ascii_letters + digits + "-._~")
# The backslash is no part of a URI, but Windows paths hold it.
_DELIMITERS = ":/?#[]@!$&'()*+,;=\\"
_NEVER_ESCAPED = _UNRESERVED.union(_DELIMITERS)
_NORMAL = re.compile(rf"[a-z][a-z0-9+.-]*:[\w.~{re.escape(_DELIMITERS)}-]*", re.ASCII)
_PERCENT = re.compile(r"%([0-9A-Fa-f]{2})?")
_AUTHORITY = re.compile(r"[^:/?#]+://[^/?#]*")
_NUMBER = r"[+-]?[0-9]+(\.[0-9]*)?(e[+-]?[0-9]{1,3})?"
_UUID = r"(?:urn:uuid:)?\{?((?:[0-9a-f]{4}-?){8})\}?"


def normalize(uri: str) -> str:
    """The one spelling of all that are equivalent (RFC 3986, section 6.2.2).

    Dot segments stay, so that no URI climbs into another resource's path. So does
    the case of the host, which a template may hand to a variable.
    """
    if _NORMAL.fullmatch(uri):
        return uri
    uri = normalize_escapes(uri)
    scheme = SCHEME.match(uri)
    if scheme is None:
        return uri
    return scheme[0].lower() + uri[scheme.end() :]


def normalize_escapes(text: str) -> str:
    """The text with just those characters escaped that have to be."""
    if _NEVER_ESCAPED.issuperset(text):
        return text
    text = _PERCENT.sub(_normal_escape, text)
    return quote(text, safe=_DELIMITERS + "%", errors="surrogatepass")


def _normal_escape(escape: re.Match[str]) -> str:
    if escape[1] is None:
        return "%25"  # Left bare, it could join what follows into a new escape.
    character = chr(int(escape[1], 16))
    if character in _UNRESERVED:
        return character
    return escape[0].upper()


def with_lower_host(uri: str) -> str:
    """The URI as a client's URL parser may send it."""
    authority = _AUTHORITY.match(uri)
    if authority is None:
        return uri
    return authority[0].lower() + uri[authority.end() :]


def likeness(uri: str) -> str:
    """What the paths of two URIs share if a handler may take them for one.

    A handler sees its variables decoded and converted, and its file system or
    database may ignore case: to it `HR%2F./007` can be `hr/7`.
    """
    path = re.split("[?#]", uri, maxsplit=1)[0]
    path = unquote(unquote(path))
    segments = [_plainest(segment) for segment in re.split(r"[/\\]", path)]
    kept = [segment for segment in segments if segment not in ("", ".")]
    return quote("/".join(kept), safe=":/", errors="surrogatepass")


def query_likeness(uri: str) -> frozenset[tuple[str, str]]:
    """The same for the names and values of the query, in any order."""
    query = uri.partition("#")[0].partition("?")[2]
    pairs = parse_qsl(query, keep_blank_values=True)
    return frozenset((name, _plainest(value)) for name, value in pairs)


def _plainest(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    if uuid := re.fullmatch(_UUID, text):
        text = uuid[1].replace("-", "")
    if not re.fullmatch(_NUMBER, text):
        return text
    whole, _, fraction = f"{Decimal(text):f}".partition(".")
    return f"{whole}.{fraction}".rstrip("0").rstrip(".")
