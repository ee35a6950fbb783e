"""What a page may reach and use: the options of `app()` as the keys that hosts read."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from arbormcp._wire.errors import DefinitionError

_ORIGIN_LISTS = {
    "connect": "connectDomains",
    "assets": "resourceDomains",
    "frames": "frameDomains",
    "base_uris": "baseUriDomains",
}
_PERMISSIONS = ("camera", "microphone", "geolocation", "clipboardWrite")

POLICY_OPTIONS = (*_ORIGIN_LISTS, "permissions", "domain", "border")

# Hosts paste these into a Content-Security-Policy, so nothing else may pass.
_ORIGIN = re.compile(
    r"(https?|wss?)://"
    r"((\*\.)?[a-z0-9-]+(\.[a-z0-9-]+)*|\[[0-9a-f:]+\])"
    r"(:([0-9]{1,5}|\*))?"
)


def policy_keys(owner: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keys for `_meta.ui`. Raises `DefinitionError`.

    With no origins there is no `csp`, which selects the strictest policy of a host:
    inline scripts and styles, and no network.
    """
    keys: dict[str, Any] = {}
    for option, key in _ORIGIN_LISTS.items():
        for text in _texts(owner, option, options.get(option)):
            origins = keys.setdefault("csp", {}).setdefault(key, [])
            origins.append(_origin(owner, option, text))
    for text in _texts(owner, "permissions", options.get("permissions")):
        keys.setdefault("permissions", {})[_permission(owner, text)] = {}

    domain = options.get("domain")
    if domain is not None:
        # Its form is for each host to define.
        if not isinstance(domain, str) or len(domain.split()) != 1:
            raise DefinitionError(f"{owner}: domain= takes a domain name.")
        keys["domain"] = domain.strip()
    border = options.get("border")
    if border is not None:
        if not isinstance(border, bool):
            raise DefinitionError(f"{owner}: border= takes True or False.")
        keys["prefersBorder"] = border
    return keys


def _texts(owner: str, option: str, given: object) -> list[str]:
    if given is None:
        return []
    if isinstance(given, str):
        return [given]
    if isinstance(given, Iterable):
        texts = list(given)
        if all(isinstance(text, str) for text in texts):
            return sorted(set(texts), key=texts.index)
    raise DefinitionError(f"{owner}: {option}= takes a list of strings.")


def _origin(owner: str, option: str, text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise DefinitionError(
            f"{owner}: {option}= takes origins, with a scheme and no path, such as "
            f"'https://api.example.com' or 'https://*.example.com'. Got {text!r}."
        )
    return origin


def _permission(owner: str, text: str) -> str:
    letters = re.sub(r"[\s_-]", "", text).lower()
    for permission in _PERMISSIONS:
        if permission.lower() == letters:
            return permission
    raise DefinitionError(
        f"{owner}: unknown permission {text!r}. Choose from {', '.join(_PERMISSIONS)}."
    )
