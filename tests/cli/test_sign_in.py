"""`arbormcp login` and `logout`, and the other commands' use of that sign-in."""

import shlex
import sys

import pytest

from tests.client.protected import Provider
from tests.client.website import serving
from tests.support.commands import arbormcp, complaint, output

BROWSER = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1]).read()"


@pytest.fixture
def provider(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    (tmp_path / "browser.py").write_text(BROWSER)
    command = shlex.join([sys.executable, str(tmp_path / "browser.py")])
    monkeypatch.setenv("BROWSER", f"{command} %s")
    provider = Provider()
    with serving(provider.respond) as site:
        provider.url = site.url
        yield provider


def test_the_commands_use_a_sign_in_until_it_is_revoked(provider):
    url = provider.url
    assert "arbormcp login" in complaint("call", url, "pay", status=3)
    assert output("login", url) == "Signed in.\n"
    provider.revoke("access")
    own_servers = {"MCP_API_KEY": "the-key-of-another-server"}
    assert output("call", url, "pay", env=own_servers) == "done\n"
    assert provider.grants == ["authorization_code", "refresh_token"]

    assert output("logout", f" {url}") == "Signed out.\n"
    assert "refresh_token-2" not in provider.valid
    assert "no sign-in" in output("logout", url)
    assert "arbormcp login" in complaint("call", url, "pay", status=3)


def test_the_other_commands_open_no_browser(provider):
    url = provider.url
    output("login", url)
    provider.needed = "write"
    provider.allowed.add("write")
    assert "login URL --scope write" in complaint("call", url, "pay", status=3)
    assert provider.sign_ins == 1
    output("login", url, "--scope", "write")
    assert provider.scopes == {"read", "write"}
    provider.valid.clear()
    assert "has ended" in complaint("list", url, status=3)


def test_a_refusal_is_one_line(provider):
    provider.denies = True
    done = arbormcp("login", provider.url)
    opening, refusal = done.stderr.splitlines()
    assert done.returncode == 1 and opening.startswith("To sign in, open http")
    assert refusal.startswith("arbormcp: ") and "access_denied" in refusal


def test_logging_out_while_the_issuer_is_down_says_so(provider):
    output("login", provider.url)
    provider.is_down = True
    assert "not revoked" in complaint("logout", provider.url)
    assert "no sign-in" in output("logout", provider.url)


@pytest.mark.parametrize("command", ["login", "logout"])
@pytest.mark.parametrize("url", ["server.py", "https://", "https://[bad/mcp"])
def test_only_a_url_will_do(command, url):
    assert "Write the URL" in complaint(command, url, status=2)


@pytest.mark.parametrize("path", ["/mcp", "/tools", "/tools/", "/"])
def test_status_uses_the_sign_in_of_any_endpoint(provider, path):
    provider.path = path

    def respond(visit):
        if not visit.place.endswith("/statusz"):
            return provider.respond(visit)
        is_known = visit.headers.get("Authorization", "")[7:] in provider.valid
        visit.answer(200 if is_known else 401, {"servers": {}})

    own_servers = {"MCP_API_KEY": "the-key-of-another-server"}
    with serving(respond) as site:
        output("login", site.origin + path)
        said = output("status", site.origin + path, env=own_servers)
    assert said == "No server is mounted.\n"
