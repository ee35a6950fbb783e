"""A real server, set up from the environment, against an issuer on loopback."""

import hmac
import json
import time

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode

from tests.support import call, events, initialize, request
from tests.support.guarded import READER, guarded, whoami
from tests.support.issuer import (
    AUDIENCE,
    bearer,
    private_key,
    public_key,
    running_issuer,
)

METADATA = "/.well-known/oauth-protected-resource"
WHERE = f'resource_metadata="https://mcp.example.com{METADATA}/mcp"'


@pytest.fixture(scope="module")
def issuer():
    with running_issuer() as issuer:
        yield issuer


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def web(request, issuer):
    settings = {
        "MCP_OAUTH_SCOPES": " mcp, offline_access ",
        "MCP_OAUTH_ADVERTISE": "None",
        "FETCH_PAUSE": 0,
        "MCP_LOG_LEVEL": "debug",
    }
    with guarded(request.param, issuer, **settings) as web:
        yield web


def signed_with_the_public_key(issuer):
    secret = private_key("first", "RS256").public_key()
    parts = {"alg": "HS256", "kid": "first"}, issuer.claims(scope="mcp")
    signed = b".".join(base64url_encode(json.dumps(part).encode()) for part in parts)
    pem = secret.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return (
        signed + b"." + base64url_encode(hmac.digest(pem, signed, "sha256"))
    ).decode()


def altered(issuer):
    header, _, signature = issuer.token(scope="mcp").split(".")
    return ".".join([header, issuer.token(scope="mcp admin").split(".")[1], signature])


def token(**changes):
    return lambda issuer: issuer.token(scope="mcp", **changes)


BAD_TOKENS = {
    "expired": token(exp=int(time.time()) - 60),
    "never expiring": token(exp=None),
    "not yet valid": token(nbf=int(time.time()) + 3600),
    "wrong audience": token(aud="https://mcp.example.com/mcp2"),
    "no audience": token(aud=None),
    "wrong issuer": token(iss="https://issuer.example.com"),
    "no issuer": token(iss=None),
    "no subject": token(sub=None),
    "empty subject": token(sub=""),
    "unsigned": lambda issuer: jwt.encode(
        issuer.claims(scope="mcp"), None, "none", {"kid": "first"}
    ),
    "symmetric algorithm": signed_with_the_public_key,
    "not the key's algorithm": lambda issuer: jwt.encode(
        issuer.claims(scope="mcp"),
        jwt.Key.load(private_key("first", "RS256"), "PS256"),
        "PS256",
        {"kid": "first"},
    ),
    "another key under a known id": token(key="stranger", header={"kid": "first"}),
    "unknown key": token(key="stranger"),
    "altered": altered,
    "opaque": lambda issuer: "not-a-jwt-0123456789",
    "deeply nested": lambda issuer: base64url_encode(b"[" * 5000).decode() + ".e30.AA",
}


@pytest.mark.parametrize("case", BAD_TOKENS)
def test_bad_tokens_are_refused(web, issuer, case):
    bad = BAD_TOKENS[case](issuer)
    response = web.ask(call("whoami"), bearer(bad))
    assert response.status_code == 401
    challenge = response.headers["www-authenticate"]
    assert (
        challenge == f'Bearer realm="mcp", error="invalid_token", scope="mcp", {WHERE}'
    )
    assert bad not in response.text + web.child.stderr


def test_a_good_token_names_its_subject_and_stays_with_the_gate(web, issuer):
    good = issuer.token(scope="mcp read", sub="reader", aud=["other", AUDIENCE])
    caller = whoami(web, {"authorization": f"bEARER  {good}"})
    assert (caller["id"], caller["scopes"]) == (f"{issuer.url}#reader", ["mcp", "read"])
    assert good not in json.dumps(caller) + web.child.stderr + str(issuer.headers)


def test_a_rotated_key_is_accepted_and_the_old_one_is_not(backend):
    with running_issuer() as issuer, guarded(backend, issuer, FETCH_PAUSE=0) as web:
        old = bearer(issuer.token())
        assert whoami(web, old)["id"].endswith("#ada")
        issuer.publish(public_key("second"))
        assert whoami(web, bearer(issuer.token("second", sub="bob")))["id"].endswith(
            "#bob"
        )
        assert web.ask(call("whoami"), old).status_code == 401

        issuer.down = True
        assert whoami(web, bearer(issuer.token("second", sub="eve")))["id"].endswith(
            "#eve"
        )
        response = web.ask(call("whoami"), bearer(issuer.token("third")))
        assert response.status_code == 503
        assert "retry-after" in response.headers
        assert "www-authenticate" not in response.headers
        web.child.logged("Cannot get the keys")


def test_a_client_without_a_token_is_led_to_the_issuer(web, issuer):
    with httpx.Client(base_url=web.base_url, trust_env=False) as anonymous:
        response = anonymous.post(
            "/mcp", params={"access_token": issuer.token(scope="mcp")}, json={}
        )
        assert response.status_code == 401
        assert (
            response.headers["www-authenticate"]
            == f'Bearer realm="mcp", scope="mcp", {WHERE}'
        )
        for path in METADATA, METADATA + "/mcp":
            assert anonymous.get(path).json() == {
                "resource": AUDIENCE,
                "authorization_servers": [issuer.url],
                "bearer_methods_supported": ["header"],
                "scopes_supported": ["mcp"],
            }


@pytest.mark.parametrize("authorization", ["Bearer", "Bearer one two"])
def test_a_malformed_header_is_a_bad_request(web, authorization):
    response = web.ask(call("whoami"), {"authorization": authorization})
    assert response.status_code == 400
    assert 'error="invalid_request"' in response.headers["www-authenticate"]


@pytest.mark.parametrize(
    ("granted", "tool", "needed"),
    [("read", "whoami", "mcp"), ("mcp", "purge", "admin mcp")],
)
def test_too_little_scope_is_told_all_that_it_needs(web, issuer, granted, tool, needed):
    for _ in "verified", "from the cache":
        response = web.ask(call(tool), bearer(issuer.token(scope=granted)))
        assert response.status_code == 403
        challenge = response.headers["www-authenticate"]
        error = 'error="insufficient_scope"'
        assert challenge == f'Bearer realm="mcp", {error}, scope="{needed}", {WHERE}'
    assert web.ask(call(tool), bearer(issuer.token(scope=needed))).status_code == 200


def test_other_authenticators_do_not_need_the_oauth_scopes(web):
    assert whoami(web, READER)["id"] == "reader"
    assert whoami(web, {"authorization": "", "x-async": "bob"})["id"] == "bob"


def test_streams_end_when_their_token_expires(web, issuer):
    expiry = int(time.time()) + 2
    headers = bearer(issuer.token(scope="mcp", exp=expiry))
    session = web.ask(initialize(), headers).headers["mcp-session-id"]
    in_session = headers | {"mcp-session-id": session}
    wanted = {"notifications": {"toolsListChanged": True}}
    with (
        web.stream("GET", "/mcp", headers=in_session) as old,
        web.streamed(request("subscriptions/listen", wanted), headers) as new,
    ):
        for stream in new, old:
            assert stream.status_code == 200
            list(events(stream))
            assert time.time() > expiry - 0.1
    # Within the allowed skew, a plain call is still answered.
    assert whoami(web, headers)["scopes"] == ["mcp"]
