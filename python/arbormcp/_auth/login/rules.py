"""`MCP_LOGIN_ALLOW`: who may come in, for those who configure without code."""

from msgspec import Struct

from arbormcp._auth.claims import Claims, look_up
from arbormcp._support.settings import items

# People can choose these for themselves, or inherit them from someone who has left.
_CHANGEABLE = {
    *("email", "upn", "login", "username", "cognito:username", "preferred_username"),
    *("name", "given_name", "family_name", "nickname", "unique_name", "company"),
    *("emails", "mail", "notification_email", "phone_number", "twitter_username"),
    *("bio", "blog", "location", "website"),
}


class _Rule(Struct, frozen=True):
    claim: str
    value: str
    scopes: list[str]

    def matches(self, claims: Claims) -> bool:
        found = look_up(claims, self.claim)
        if not isinstance(found, list):
            found = [found]
        return any(self._equals(one) for one in found if isinstance(one, str | int))

    def _equals(self, found: str | int) -> bool:
        if self.claim in ("hd", "tid", "oid"):  # a domain and GUIDs, which have no case
            return str(found).lower() == self.value.lower()
        return str(found) == self.value


class Rules:
    """An `allow=` from text such as `hd=example.com read, sub=583231 read write`.

    A person gets the scopes of all the rules that they match. Raises `ValueError`,
    saying what the text must be.
    """

    def __init__(self, text: str) -> None:
        self._rules = [_rule(part) for part in items(text)]
        if not self._rules:
            raise _malformed()

    async def __call__(self, claims: Claims) -> set[str] | None:
        matched = [rule for rule in self._rules if rule.matches(claims)]
        if not matched:
            return None
        return {scope for rule in matched for scope in rule.scopes}


def _rule(text: str) -> _Rule:
    claim, _, rest = text.partition("=")
    if len(claim.split()) != 1 or not rest.split():
        raise _malformed()
    claim = claim.strip()
    value, *scopes = rest.split()
    if any("=" in scope for scope in scopes):  # a comma is missing
        raise _malformed()
    if claim.lower() in _CHANGEABLE:
        raise ValueError(
            f"about a claim that cannot change hands, such as sub or hd, not {claim}"
        )
    return _Rule(claim, value, scopes)


def _malformed() -> ValueError:
    return ValueError(
        "comma-separated rules, each claim=value and then any scopes, such as: "
        "hd=example.com orders:read, sub=583231 orders:read orders:write"
    )
