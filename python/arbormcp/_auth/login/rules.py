"""`MCP_LOGIN_ALLOW`: who may come in, for those who configure without code."""

import re
from collections.abc import Collection

from msgspec import Struct

from arbormcp._auth.claims import Claims, look_up
from arbormcp._support.settings import quoted_items
from arbormcp._wire.errors import StartupError

# People can choose these for themselves, or inherit them from someone who has left.
_CHANGEABLE = {
    *("email", "upn", "login", "username", "cognito:username", "preferred_username"),
    *("name", "given_name", "family_name", "nickname", "unique_name", "company"),
    *("emails", "mail", "notification_email", "phone_number", "twitter_username"),
    *("bio", "blog", "location", "website"),
}
# A domain, GUIDs, and GitHub's names, which have neither case nor spaces.
_CASELESS = {"hd", "tid", "oid", "orgs", "teams"}
_ONE_WORD = {*_CASELESS, "sub", "iss", "org_ids", "team_ids", "id"}

_RULE = re.compile(r'([^\s="]+)\s*=\s*("[^"]+"|[^\s"]+)((?:\s+[^\s="]+)*)')


class _Rule(Struct, frozen=True):
    claim: str
    value: str
    scopes: list[str]
    is_quoted: bool

    def matches(self, claims: Claims) -> bool:
        found = look_up(claims, self.claim)
        return any(map(self._equals, found if isinstance(found, list) else [found]))

    def _equals(self, found: object) -> bool:
        if not isinstance(found, str | int):
            return False
        # Some providers, such as Cognito, send a boolean as text.
        is_boolean = self.value.lower() in ("true", "false") and not self.is_quoted
        if isinstance(found, bool) or is_boolean or self.claim in _CASELESS:
            return str(found).lower() == self.value.lower()
        return str(found) == self.value

    def may_be_cut_short(self) -> bool:
        """Whether its first scope could as well be the next word of its value."""
        if self.is_quoted or self.claim in _ONE_WORD or not self.scopes:
            return False
        is_boolean = self.value.lower() in ("true", "false")
        return not (is_boolean or ":" in self.scopes[0])


class Rules:
    """An `allow=` from text such as `hd=example.com read, groups="Sales EU" write`.

    A person gets the scopes of all the rules that they match. Raises `ValueError`,
    saying what the text must be.
    """

    def __init__(self, text: str) -> None:
        self._rules = [_rule(part) for part in quoted_items(text)]
        if not self._rules:
            raise _malformed()
        # Issuers of identity assertions, other than the provider.
        self.other_issuers: Collection[str] = ()

    async def __call__(self, claims: Claims) -> set[str] | None:
        if claims.get("iss") in self.other_issuers:
            # A `sub` is unique only at its issuer, so a bare one names the provider's.
            claims = {**claims, "sub": f"{claims['iss']}#{claims['sub']}"}
        matched = [rule for rule in self._rules if rule.matches(claims)]
        if not matched:
            return None
        return {scope for rule in matched for scope in rule.scopes}

    def claims(self) -> set[str]:
        """The names of the claims that the rules go by."""
        return {rule.claim for rule in self._rules}

    def check_unambiguous(self) -> None:
        """Raise `StartupError` for a rule that may mean a name with a space in it.

        `groups=Sales Managers` would otherwise admit everyone in the group `Sales`.
        """
        for rule in self._rules:
            if rule.may_be_cut_short():
                claim, value, word = rule.claim, rule.value, rule.scopes[0]
                raise StartupError(
                    f"In MCP_LOGIN_ALLOW, {word!r} may be a scope or part of a name. "
                    f'Put the name in quotes: {claim}="{value} {word}" if it is part '
                    f'of the name, or else {claim}="{value}" {word}.'
                )


def _rule(text: str) -> _Rule:
    parts = _RULE.fullmatch(text)
    if parts is None:
        raise _malformed()
    claim, value, scopes = parts.groups()
    if claim.lower() in _CHANGEABLE:
        raise ValueError(
            f"about a claim that cannot change hands, such as sub or hd, not {claim}"
        )
    return _Rule(claim, value.strip('"'), scopes.split(), value.startswith('"'))


def _malformed() -> ValueError:
    return ValueError(
        "comma-separated rules, each claim=value and then any scopes, with quotes "
        "around a value that has spaces or commas, such as: hd=example.com "
        'orders:read, groups="Sales Managers" orders:read orders:write'
    )
