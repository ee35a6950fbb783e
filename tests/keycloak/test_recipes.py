"""The manual's Keycloak recipes, run as they are written, against a real Keycloak."""

import json
import os
import re
import secrets
import shlex
import subprocess
from html import unescape
from pathlib import Path

import anyio
import httpx
import pytest

from arbormcp import Client, Error
from arbormcp.client import (
    BrowserLogin,
    ClientCredentials,
    ConnectionFailed,
    SignInFailed,
)
from tests.support import ROOT, free_port, serving_http

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]

KEYCLOAK = os.environ["ARBORMCP_KEYCLOAK"]
ISSUER = f"{KEYCLOAK}/realms/shop"
ALL_TOOLS = ["opening_hours", "refund", "whoami"]
READERS_TOOLS = ["opening_hours", "whoami"]
PASSWORD = "their-password"


class Recipe:
    """One section of the manual, with its two example hosts moved to loopback."""

    def __init__(self, heading):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        manual = (ROOT / "docs" / "sign-in-providers.md").read_text("utf-8")
        section = manual.partition(f"### {heading}\n")[2].partition("\n##")[0]
        section = section.replace("https://keycloak.example.com", KEYCLOAK)
        section = section.replace("https://mcp.example.com", self.url[:-4])
        blocks = re.findall(r"```sh\n(.*?)```", section, re.S)
        self.commands = "".join(one for one in blocks if "kcadm.sh" in one)
        (settings,) = [one for one in blocks if "kcadm.sh" not in one]
        self.variables = dict(pair.split("=", 1) for pair in shlex.split(settings))

    def serving(self):
        env = self.variables | {"MCP_API_KEY": "", "MCP_STATE_KEY": secrets.token_hex()}
        return serving_http(
            Path(__file__).with_name("orders.py"), env=env, port=self.port
        )


def admin(method, path, body=None):
    """One request to the admin API of the realms."""
    form = {"grant_type": "password", "client_id": "admin-cli"}
    form |= {"username": "admin", "password": "admin"}
    with httpx.Client(base_url=KEYCLOAK, trust_env=False, timeout=60) as http:
        granted = http.post("/realms/master/protocol/openid-connect/token", data=form)
        headers = {"authorization": f"Bearer {granted.json()['access_token']}"}
        response = http.request(
            method, f"/admin/realms{path}", json=body, headers=headers
        )
    assert response.is_success, response.text
    if response.status_code == 201:
        return response.headers["location"].rpartition("/")[2]
    return response.content and response.json()


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    admin("POST", "", {"realm": "shop", "enabled": True, "revokeRefreshToken": True})
    admin("POST", "/shop/groups", {"name": "Sales Managers"})
    admin("POST", "/shop/groups", {"name": "Sales"})
    oauth, login = Recipe("With `OAuth`"), Recipe("With `Login`")
    script = (
        f"kcadm.sh config credentials --server {KEYCLOAK} --realm master"
        f" --user admin --password admin\n{oauth.commands}{login.commands}"
    )
    home = f"-Duser.home={tmp_path_factory.mktemp('kcadm')}"  # for its own sign-in
    env = os.environ | {"KC_OPTS": f"{os.environ.get('KC_OPTS', '')} {home}"}
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=env, check=True)
    yield oauth, login
    admin("DELETE", "/shop")


@pytest.fixture(scope="module")
def oauth_url(recipes):
    with recipes[0].serving():
        yield recipes[0].url


@pytest.fixture(scope="module")
def login_url(recipes):
    with recipes[1].serving():
        yield recipes[1].url


class Person:
    """A new user of the realm, who fills in each form and says yes."""

    def __init__(self, folder, roles=(), groups=()):
        self.name, self.visits = secrets.token_hex(4), 0
        self.token_file = folder / f"{self.name}.json"
        profile = {"username": self.name, "email": f"{self.name}@example.org"}
        profile |= {
            "firstName": "A",
            "lastName": "B",
            "enabled": True,
            "groups": groups,
        }
        profile["credentials"] = [{"type": "password", "value": PASSWORD}]
        self.id = admin("POST", "/shop/users", profile)
        self.change_roles("POST", roles)

    def change_roles(self, method, names):
        roles = [admin("GET", f"/shop/roles/{name}") for name in names]
        admin(method, f"/shop/users/{self.id}/role-mappings/realm", roles)

    def login(self, **options):
        return BrowserLogin(
            token_file=self.token_file, open_browser=self.visit, **options
        )

    async def tools(self, url, **options):
        return await tools(url, self.login(**options))

    def make_renewal_due(self):
        stored = json.loads(self.token_file.read_bytes())
        for grant in stored["grants"].values():
            grant |= {"renew_at": 1.0, "access_token": "ended"}
        self.token_file.write_text(json.dumps(stored))

    def visit(self, url):
        self.visits += 1
        cookies, form = {}, None
        with httpx.Client(trust_env=False, timeout=60) as http:
            for _ in range(20):
                # By hand, since httpx sends no Secure cookie to loopback.
                headers = {"cookie": "; ".join(map("=".join, cookies.items()))}
                page = http.request(
                    "POST" if form else "GET", url, data=form, headers=headers
                )
                for line in page.headers.get_list("set-cookie"):
                    name, _, cookies[name] = line.partition(";")[0].partition("=")
                action = re.search(r'<form[^>]* action="([^"]+)"', page.text)
                if page.is_redirect:
                    url, form = page.url.join(page.headers["location"]), None
                elif action:
                    hidden = re.findall(
                        r'name="(code|request)" value="([^"]*)"', page.text
                    )
                    url, form = page.url.join(unescape(action[1])), dict(hidden)
                    form |= {"username": self.name, "password": PASSWORD}
                    form |= {"accept": "Yes", "decision": "allow"}
                else:
                    break
        assert page.url.path == "/callback", page.text


async def tools(url, auth):
    async with Client(url, auth=auth) as client:
        return sorted(tool.name for tool in await client.list_tools())


async def test_a_client_that_registers_itself(oauth_url, tmp_path):
    person = Person(tmp_path, ["orders:read"])
    async with Client(oauth_url, auth=person.login()) as client:
        assert (await client.call_tool("whoami")).text == f"{ISSUER}#{person.id}"
        with pytest.raises(Error, match="orders:write"):
            await client.call_tool("refund", {"order": 1})
    person.change_roles("POST", ["orders:write"])
    person.make_renewal_due()
    assert (await person.tools(oauth_url), person.visits) == (ALL_TOOLS, 1)


async def test_a_registered_client(oauth_url, tmp_path):
    person = Person(tmp_path, ["orders:read"])
    assert await person.tools(oauth_url, client_id="desk") == READERS_TOOLS


async def test_a_machine(oauth_url):
    auth = ClientCredentials("reports", "REPORTS_SECRET", issuer=ISSUER)
    assert await tools(oauth_url, auth) == READERS_TOOLS


@pytest.mark.parametrize("client_id", [None, "desk"])
async def test_someone_with_no_role_gets_nothing(oauth_url, tmp_path, client_id):
    with pytest.raises(ConnectionFailed, match="401"):
        await Person(tmp_path).tools(oauth_url, client_id=client_id)


async def test_a_scope_that_keycloak_hands_to_anyone_grants_nothing(
    oauth_url, tmp_path
):
    scope = {"name": "orders:write", "protocol": "openid-connect"}
    scope_id = admin("POST", "/shop/client-scopes", scope)
    admin("PUT", f"/shop/default-optional-client-scopes/{scope_id}")
    person = Person(tmp_path, ["orders:read"])
    assert await person.tools(oauth_url, scopes="mcp orders:write") == READERS_TOOLS
    (grant,) = json.loads(person.token_file.read_bytes())["grants"].values()
    assert "orders:write" in grant["granted"]
    admin("DELETE", f"/shop/client-scopes/{scope_id}")


async def test_programs_share_a_single_use_refresh_token(oauth_url, tmp_path):
    person = Person(tmp_path, ["orders:read"])
    await person.tools(oauth_url)
    for _ in range(2):
        person.make_renewal_due()
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(person.tools, oauth_url)
    assert person.visits == 1


async def test_signing_in_again_needs_no_second_client(oauth_url, tmp_path):
    person = Person(tmp_path, ["orders:read"])
    await person.tools(oauth_url)
    clients, kept = len(admin("GET", "/shop/clients")), person.token_file.read_bytes()
    assert await person.login().sign_out(oauth_url)
    person.token_file.write_bytes(kept)  # Its refresh token has been revoked.
    person.make_renewal_due()
    assert (await person.tools(oauth_url), person.visits) == (READERS_TOOLS, 2)
    assert len(admin("GET", "/shop/clients")) == clients


async def test_login_admits_the_group_and_revokes_at_keycloak(login_url, tmp_path):
    person = Person(tmp_path, groups=["Sales Managers"])
    assert await person.tools(login_url) == ALL_TOOLS
    for _ in range(2):
        person.make_renewal_due()
        assert (await person.tools(login_url), person.visits) == (ALL_TOOLS, 1)
    (client,) = admin("GET", "/shop/clients?clientId=orders")
    sessions = f"/shop/users/{person.id}/offline-sessions/{client['id']}"
    assert len(admin("GET", sessions)) == 1
    await person.login().sign_out(login_url)
    assert admin("GET", sessions) == []


async def test_login_refuses_another_group_by_name(login_url, tmp_path):
    person = Person(tmp_path, groups=["Sales"])
    with pytest.raises(SignInFailed, match=f"{person.name}@example.org may not"):
        await person.tools(login_url)


@pytest.mark.parametrize("recipe", ["oauth_url", "login_url"])
async def test_someone_without_offline_access(oauth_url, login_url, tmp_path, recipe):
    url = {"oauth_url": oauth_url, "login_url": login_url}[recipe]
    person = Person(tmp_path, ["orders:read", "orders:write"], ["Sales Managers"])
    person.change_roles("DELETE", ["default-roles-shop"])
    assert await person.tools(url) == ALL_TOOLS
    visits = person.visits
    person.make_renewal_due()
    assert (await person.tools(url), person.visits) == (ALL_TOOLS, visits)
