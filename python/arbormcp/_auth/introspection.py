"""Asks an issuer what an opaque token stands for, by RFC 7662."""

import time
from typing import Any

import anyio

from arbormcp._log.logger import get_logger
from arbormcp._oauth.token_endpoint import SECRET_BASIC, ClientIdentity, post_as
from arbormcp._wire.errors import Error, Refusal, StartupError
from arbormcp._wire.messages import Json

from .bearer import unavailable
from .claims import CLOCK_SKEW, Invalid
from .issuer import Issuer
from .keys import mask_while_alive

REMEMBER_FOR = 60.0
MAX_QUESTIONS = 200  # under way at once

log = get_logger("arbormcp.auth")


class _Question:
    """One request to the issuer, shared by all who bring that token meanwhile."""

    def __init__(self) -> None:
        self.ended = anyio.Event()
        self.answer: Json | None = None
        self.failed = False


class Introspection:
    """Raises `StartupError` unless `credentials` is a client id and a secret."""

    def __init__(self, issuer: Issuer, credentials: Any) -> None:
        match credentials:
            case (str(client_id), str(secret)) if client_id.strip() and secret.strip():
                mask_while_alive(self, secret)
            case _:
                raise StartupError(
                    "introspect= takes (client_id, secret), and MCP_OAUTH_INTROSPECT "
                    "takes client_id:secret."
                )
        self._client = ClientIdentity(client_id.strip(), secret.strip(), SECRET_BASIC)
        self._issuer = issuer
        self._endpoint: str | None = None
        self._questions: dict[str, _Question] = {}

    async def claims(self, token: str) -> Json:
        """Raises `Invalid`, or a 503 `Refusal` if the issuer gives no answer."""
        claims = dict(await self._shared_answer(token))
        if claims.get("active") is not True:
            raise Invalid("its issuer says that it is not active")
        claims.setdefault("iss", self._issuer.name)
        if not self._issuer.is_named_in(claims):
            raise Invalid("it is from another issuer or tenant")
        # A token that a client got for itself may have no subject but that client.
        claims.setdefault("sub", claims.get("client_id"))
        if not isinstance(claims["sub"], str) or not claims["sub"]:
            raise Invalid("it has no subject")
        _check_dates(claims)
        return claims

    async def _shared_answer(self, token: str) -> Json:
        while True:
            question = self._questions.get(token)
            if question is None:
                question = await self._ask(token)
            else:
                await question.ended.wait()
            if question.failed:
                raise _no_answer()
            if question.answer is not None:  # else its asker was cancelled: ask anew
                return question.answer

    async def _ask(self, token: str) -> _Question:
        if len(self._questions) >= MAX_QUESTIONS:
            raise _no_answer()
        question = self._questions[token] = _Question()
        try:
            question.answer = await self._request(token)
        except Error as error:
            log.warning("Cannot introspect tokens at %s: %s", self._issuer.url, error)
            self._endpoint = None  # it may have moved
            question.failed = True
        finally:
            del self._questions[token]
            question.ended.set()
        return question

    async def _request(self, token: str) -> Json:
        if self._endpoint is None:
            metadata = await self._issuer.discover("introspection_endpoint")
            self._endpoint = str(metadata.introspection_endpoint)
        form = {"token": token, "token_type_hint": "access_token"}
        return await post_as(self._client, self._endpoint, form, Json)


def _check_dates(claims: Json) -> None:
    now = time.time()
    begins = claims.get("nbf", now)
    ends = claims.get("exp", now + REMEMBER_FOR)
    if not isinstance(begins, int | float) or not isinstance(ends, int | float):
        raise Invalid("its dates are not numbers")
    if not begins - CLOCK_SKEW <= now < ends:
        raise Invalid("it is out of date")


def _no_answer() -> Refusal:
    return unavailable("The token cannot be checked: its issuer is unavailable.")
