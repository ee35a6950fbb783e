"""The desk on stdio and under `Login`, and a person who answers its pages."""

import itertools
import json
import re
from contextlib import ExitStack, contextmanager
from html import unescape
from pathlib import Path

import httpx

from tests.auth.login.provider import CLIENT_ID, CLIENT_SECRET, challenge_of, query_of
from tests.auth.login.rig import REDIRECT, VERIFIER, ticket_in
from tests.support import (
    PATIENCE,
    Child,
    call,
    headers_for,
    initialize,
    legacy,
    serving_http,
    wait_until,
)
from tests.support.fleet import STATE_KEY

DESK = Path(__file__).with_name("desk.py")
BOOKING = {"name": "Ada", "code": "LON", "guests": "2", "day": "2027-03-01"}


class Desktop:
    """The files of one test: the desk's ledger, and a BROWSER that opens no window.

    It notes each address, and prints it too, as real ones do when something is wrong.
    """

    def __init__(self, folder):
        self._ledger, self._opened = folder / "ledger", folder / "opened"
        self._ledger.touch()
        self._opened.touch()
        self._seen = 0
        self.program = folder / "my browser"
        self.program.write_text(
            f'#!/bin/sh\necho "$@"; echo "$@" >&2; echo "$@" >> "{self._opened}"\n'
        )
        self.program.chmod(0o755)
        self.env = {"DESK_LEDGER": str(self._ledger), "BROWSER": str(self.program)}

    def done(self):
        return [json.loads(line) for line in self._ledger.read_text().splitlines()]

    def opened(self):
        return self._opened.read_text().splitlines()

    def next_page(self):
        wait_until(lambda: len(self.opened()) > self._seen, "a page to be opened")
        self._seen += 1
        return self.opened()[self._seen - 1]


class Host(Child):
    """A server on stdio, and a client of it that declares no capabilities."""

    def __init__(self, desktop, script=DESK, revision=None, **env):
        super().__init__(script, env=desktop.env | env)
        self._ids = itertools.count(2)
        self._revision = revision
        if revision:
            self.ask(initialize(revision))

    def begin(self, name, /, **arguments):
        """Gives the request's id."""
        id = next(self._ids)
        if self._revision:
            params = {"name": name, "arguments": arguments}
            self.send(legacy("tools/call", params, id=id))
        else:
            self.send(call(name, arguments, id=id))
        return id

    def result(self):
        while "id" not in (message := self.receive()):
            pass
        return message["result"]

    def call(self, name, /, **arguments):
        self.begin(name, **arguments)
        return self.result()

    def collect(self, name, /, **arguments):
        return until_finished(lambda: self.call(name, **arguments))


def is_handed_over(result):
    return "arbormcp/task" in result.get("_meta", {})


def until_finished(call):
    """Calls again for as long as it is told to, as a model would."""
    return wait_until(lambda: not is_handed_over(result := call()) and result)


def text_in(result):
    return result["content"][0]["text"]


def link_in(result):
    assert result["isError"] and "again with the same arguments" in text_in(result)
    return re.search(r"http://\S+", text_in(result))[0]


def visible(page):
    """The text of a page, as its reader sees it."""
    return unescape(re.sub(r"<[^>]*>", "", page.text.partition("<main>")[2]))


class Browser(httpx.Client):
    def __init__(self):
        super().__init__(timeout=PATIENCE, trust_env=False, verify=False)

    def press(self, button, url, fields=None, **headers):
        origin = "http://" + httpx.URL(url).netloc.decode()
        form = {**(fields or {}), "arbormcp.decision": button}
        return self.post(url, data=form, headers={"origin": origin} | headers)


class Person(Browser):
    """Someone with an account at `provider`, and a host that has signed them in."""

    def __init__(self, name, base, provider):
        super().__init__()
        self._name, self._base, self._provider = name, base, provider

    def __enter__(self):
        super().__enter__()
        self.token = self._sign_in()
        return self

    def open(self, link):
        self._provider.person = {"sub": self._name}
        return self.get(link, follow_redirects=True)

    def send_message(self, message, at=None):
        headers = headers_for(message) | {"authorization": f"Bearer {self.token}"}
        headers["accept"] = "application/json"
        return self.post(f"{at or self._base}/mcp", json=message, headers=headers)

    def call(self, name, at=None, /, **arguments):
        return self.send_message(call(name, arguments), at).json()["result"]

    def collect(self, name, at=None, /, **arguments):
        return until_finished(lambda: self.call(name, at, **arguments))

    def _sign_in(self):
        self._provider.person = {"sub": self._name}
        oauth = self._base + "/oauth"
        registered = self.post(oauth + "/register", json={"redirect_uris": [REDIRECT]})
        client = {"client_id": registered.json()["client_id"], "redirect_uri": REDIRECT}
        proof = {"code_challenge": challenge_of(VERIFIER)}
        query = client | proof | {"response_type": "code"}
        page = self.get(
            oauth + "/authorize", params=query | {"code_challenge_method": "S256"}
        )
        consent = {"request": ticket_in(page), "decision": "allow"}
        onward = self.post(oauth + "/consent", data=consent)
        back = self.get(self._provider.sign_in(onward.headers["location"]))
        code = query_of(back.headers["location"])["code"]
        grant = {"grant_type": "authorization_code", "code_verifier": VERIFIER}
        tokens = self.post(oauth + "/token", data=client | grant | {"code": code})
        self.cookies.clear()
        return tokens.json()["access_token"]


@contextmanager
def under_login(desktop, provider, ports, public_port=None, **env):
    """A worker at each port, on the two backends in turn. Gives them as `Web`s."""
    settings = {
        "MCP_LOGIN_PROVIDER": provider.url,
        "MCP_LOGIN_CLIENT_ID": CLIENT_ID,
        "MCP_LOGIN_CLIENT_SECRET": CLIENT_SECRET,
        "MCP_LOGIN_RESOURCE": f"http://127.0.0.1:{public_port or ports[0]}/mcp",
        "MCP_LOGIN_ALLOW": "sub=ada, sub=bob",
        "MCP_STATE_KEY": STATE_KEY,
        "MCP_TASK_WAIT": 0.3,
        **desktop.env,
        **env,
    }
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                serving_http(DESK, env={"MCP_BACKEND": backend} | settings, port=port)
            )
            for port, backend in zip(ports, ["asyncio", "trio"], strict=False)
        ]
