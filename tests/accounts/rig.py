"""Workers of a gateway under `Login`, and people who use it with a browser."""

import re
from contextlib import ExitStack, contextmanager
from html import unescape
from pathlib import Path

import httpx

from arbormcp import Client
from tests.auth.login.provider import CLIENT_ID, CLIENT_SECRET, challenge_of, query_of
from tests.auth.login.rig import REDIRECT, VERIFIER, ticket_in
from tests.client.protected import Provider
from tests.client.website import MODERN, serving
from tests.support import KEY, PATIENCE, ROOT, free_port, serving_http
from tests.support.fleet import STATE_KEY, round_robin

HERE = Path(__file__).parent


class Bank(Provider):
    """It lists the tool that it serves."""

    def respond(self, visit):
        is_known = visit.headers.get("Authorization", "")[7:] in self.valid
        if is_known and visit.method == "server/discover":
            about = {"supportedVersions": [MODERN], "capabilities": {"tools": {}}}
            return visit.result(about)
        if is_known and visit.method == "tools/list":
            return visit.result({"tools": [{"name": "pay", "inputSchema": {}}]})
        return super().respond(visit)


class Site:
    """Two workers, one on each backend, which take the browser's requests in turn."""

    def __init__(self, stack, folder, prefix="", strips=False):
        self.folder = folder
        self.tracker = stack.enter_context(serving_http(HERE / "tracker_server.py"))
        self.bank = Bank()
        self._bank_url = stack.enter_context(serving(self.bank.respond)).url
        self.ports = free_port(), free_port()
        proxy = round_robin(*self.ports, prefix=prefix, strips=strips)
        self.origin = f"http://127.0.0.1:{stack.enter_context(proxy)}"
        self.base = self.origin + prefix
        self._running = stack.enter_context(ExitStack())
        self.workers = []

    def start(self, provider_url, program=(HERE / "gateway_server.py",), **changes):
        """Also for a restart."""
        self._running.close()
        env = {
            "PYTHONPATH": ROOT,
            "NO_PROXY": "127.0.0.1,localhost",
            "TRACKER": self.tracker.url,
            "BANK": self._bank_url,
            "MCP_API_KEY": KEY,
            "MCP_LOGIN_PROVIDER": provider_url,
            "MCP_LOGIN_CLIENT_ID": CLIENT_ID,
            "MCP_LOGIN_CLIENT_SECRET": CLIENT_SECRET,
            "MCP_LOGIN_RESOURCE": f"{self.base}/mcp",
            "MCP_LOGIN_ALLOW": f"iss={provider_url}",
            "MCP_STATE_KEY": STATE_KEY,
            "MCP_STORE_URL": f"sqlite:///{self.folder / 'store.db'}",
            "MCP_AUDIT_LOG": self.folder / "audit.log",
            "MCP_LOG_LEVEL": "debug",
            **changes,
        }
        self.workers = [
            self._running.enter_context(
                serving_http(*program, env=env | {"MCP_BACKEND": backend}, port=port)
            )
            for port, backend in zip(self.ports, ["asyncio", "trio"], strict=True)
        ]

    def tracker_state(self, **changes):
        return self.tracker.post("/state", json=changes).json()

    def written(self):
        """All that the workers have logged or stored."""
        files = [one.read_bytes() for one in self.folder.iterdir() if one.is_file()]
        logs = [worker.child.stderr for worker in self.workers]
        return "".join([*logs, b"".join(files).decode(errors="replace")])


@contextmanager
def new_site(folder, **proxy):
    with ExitStack() as stack:
        yield Site(stack, folder, **proxy)


def link_in(result):
    assert result.is_error, result.text
    return re.search(r"http://\S+", result.text)[0]


class Person(httpx.Client):
    """A browser with its cookies, and the token of that person's app."""

    def __init__(self, site, provider, name):
        super().__init__(
            base_url=site.base, timeout=PATIENCE, trust_env=False, verify=False
        )
        self.site, self.provider, self.name = site, provider, name
        self.pages = []

    def sign_in(self):
        registered = self.post("/oauth/register", json={"redirect_uris": [REDIRECT]})
        common = {"client_id": registered.json()["client_id"], "redirect_uri": REDIRECT}
        asked = {"response_type": "code", "code_challenge_method": "S256"}
        asked["code_challenge"] = challenge_of(VERIFIER)
        consent = self.get("/oauth/authorize", params=common | asked)
        form = {"request": ticket_in(consent), "decision": "allow"}
        back = self.follow(self.post("/oauth/consent", data=form), until=REDIRECT)
        form = {"grant_type": "authorization_code", "code_verifier": VERIFIER}
        form["code"] = query_of(back.headers["location"])["code"]
        self.token = self.post("/oauth/token", data=common | form).json()[
            "access_token"
        ]

    def app(self, worker=0, **options):
        return Client(self.site.workers[worker].url, auth=self.token, **options)

    def follow(self, response, until="nowhere"):
        self.provider.person = {"sub": self.name}
        while response.is_redirect and not response.headers["location"].startswith(
            until
        ):
            response = self.get(response.headers["location"])
        self.pages.append(response.text)
        return response

    def open(self, url="/oauth/pages/accounts"):
        return self.follow(self.get(url))

    def press(self, page, heading, do="connect", **fields):
        """Sends the form under that heading."""
        (form,) = (one for one in page.text.split("<form") if f"<h2>{heading}<" in one)
        action, key = map(
            unescape, re.findall('(?:action|"account" value)="(.*?)"', form)
        )
        fields |= {"account": key, "do": do}
        headers = {"origin": self.site.origin}
        return self.follow(self.post(action, data=fields, headers=headers))

    def sign_in_at_tracker(self, page, account, until="nowhere"):
        form = self.press(page, "tracker")
        assert 'name="account"><button>' in form.text, form.text
        return self.follow(self.post(form.url, data={"account": account}), until)

    async def link_for(self, tool):
        async with self.app() as app:
            return link_in(await app.call_tool(tool))

    async def enter(self, secret):
        page = self.open(await self.link_for("backwards"))
        return self.press(page, "NOTES_TOKEN", secret=secret)

    async def connect_tracker(self):
        page = self.open(await self.link_for("tracker_connect"))
        return self.sign_in_at_tracker(page, f"{self.name}@tracker")
