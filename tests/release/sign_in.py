"""The steps of a sign-in, for the script that saves them and the test that goes on.

The ports are fixed, because `Login` ties its records and tokens to both addresses. So
test runs on one machine take turns at them.
"""

import os
import re
import time
from contextlib import contextmanager
from html import unescape

import httpx

from tests.auth.login.provider import challenge_of, query_of, running_provider
from tests.release import rig
from tests.support import (
    ROOT,
    Child,
    call,
    headers_for,
    reserve_port,
    serving_http,
    wait_until,
)
from tests.support.fleet import STATE_KEY

PROVIDER_PORT, SERVER_PORT = 24817, 24818
PROVIDER = f"http://127.0.0.1:{PROVIDER_PORT}"
ORIGIN = f"http://127.0.0.1:{SERVER_PORT}"
RESOURCE = ORIGIN + "/mcp"
REDIRECT = "http://127.0.0.1:7777/callback"  # Nothing goes there.
VERIFIER = "a-verifier-" + "x" * 40
PROGRAMS = rig.HERE / "sign_in_programs.py"


def settings(now):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return {"CLOCK": now, "PYTHONPATH": path}


@contextmanager
def serving(redis, now):
    """The provider and a browser, beside a server whose clock begins at `now`."""
    env = settings(now) | {
        "MCP_API_KEY": "",
        "MCP_STORE_URL": redis.url,
        "MCP_STATE_KEY": STATE_KEY,
    }
    turn = wait_until(lambda: reserve_port(SERVER_PORT), "another test run", 90)
    with turn, running_provider(PROVIDER_PORT) as provider:
        provider.person["exp"] = int(time.time()) + 3 * 3600
        with serving_http(PROGRAMS, env=env, port=SERVER_PORT), Browser() as browser:
            yield provider, browser


def call_with(token_file, now, may_sign_in=False):
    """Who the server takes a `BrowserLogin` with this file for."""
    with Child(PROGRAMS, token_file, may_sign_in, env=settings(now)) as client:
        assert client.wait() == 0, client.stderr
        return client.lines.get().decode().strip()


class Browser(httpx.Client):
    """A person's browser, and the app that they sign in to."""

    def __init__(self):
        super().__init__(base_url=ORIGIN, trust_env=False, verify=False, timeout=30)

    def register(self):
        metadata = {"client_name": "Desk", "redirect_uris": [REDIRECT]}
        return self.post("/oauth/register", json=metadata).json()["client_id"]

    def authorize(self, client_id):
        query = {
            "response_type": "code",
            "client_id": client_id,
            "redirect_uri": REDIRECT,
            "code_challenge": challenge_of(VERIFIER),
            "code_challenge_method": "S256",
            "resource": RESOURCE,
            "scope": "read",
        }
        return self.open_form(httpx.URL("/oauth/authorize", params=query))

    def open_form(self, url):
        page = self.get(url)
        assert page.status_code == 200, page.text
        # By hand, since httpx sends no Secure cookie over plain HTTP.
        self.headers["cookie"] = page.headers["set-cookie"].partition(";")[0]
        return unescape(re.search(r'name="request" value="([^"]*)"', page.text)[1])

    def consent(self, form):
        """Gives the callback URL, to which the provider sends the browser back."""
        fields = {"request": form, "decision": "allow"}
        onward = self.post("/oauth/consent", data=fields, headers={"origin": ORIGIN})
        assert onward.status_code == 303, onward.text
        return self.get(onward.headers["location"]).headers["location"]

    def come_back(self, callback):
        """Gives the app's redirect URL, which holds the code."""
        response = self.get(callback)
        assert response.status_code == 303, response.text
        return response.headers["location"]

    def code_from(self, callback):
        return query_of(self.come_back(callback))["code"]

    def sign_in(self, client_id):
        return self.code_from(self.consent(self.authorize(client_id)))

    def redeem(self, client_id, code):
        proof = {"code": code, "redirect_uri": REDIRECT, "code_verifier": VERIFIER}
        return self._tokens(client_id, grant_type="authorization_code", **proof)

    def refresh(self, client_id, tokens):
        proof = {"refresh_token": tokens["refresh_token"]}
        return self._tokens(client_id, grant_type="refresh_token", **proof)

    def _tokens(self, client_id, **form):
        response = self.post("/oauth/token", data={"client_id": client_id, **form})
        assert response.status_code == 200, response.text
        return response.json()

    def whoami(self, tokens):
        """The principal's id, and their token at the provider."""
        message = call("whoami")
        bearer = {"authorization": f"Bearer {tokens['access_token']}"}
        reply = self.post("/mcp", json=message, headers=headers_for(message) | bearer)
        assert reply.status_code == 200, reply.text
        return reply.json()["result"]["structuredContent"]
