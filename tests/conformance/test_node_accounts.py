"""Two people connect their accounts in a real browser, through one gateway.

Behind it are a published stdio server and a server on the official SDK.
"""

import json
import shutil
from pathlib import Path

from tests.accounts.rig import new_site
from tests.conformance.oidc_provider import running_provider

MODULES = Path(__file__).parent / "node_modules" / "@modelcontextprotocol"
PUBLISHED = MODULES / "server-everything" / "dist" / "index.js"


def test_two_people_use_their_own_secrets_and_sign_ins(node, tmp_path):
    chromium = shutil.which("chromium")
    assert chromium, "This test needs chromium on PATH."
    screenshots = tmp_path / "screenshots"
    with (
        new_site(tmp_path) as site,
        running_provider(f"{site.origin}/oauth/callback") as provider,
    ):
        site.start(provider, PUBLISHED=PUBLISHED, MCP_LOGIN_ALLOW="sub=ada, sub=grace")
        output = node(
            "accounts_browser.mjs", chromium, f"{site.origin}/mcp", screenshots
        )
        written, tokens = site.written(), site.tracker_state()["issued"]
    people = json.loads(output)
    assert list(people) == ["ada", "grace"]
    for name, seen in people.items():
        assert {"notes_connect", "tracker_connect"} <= {*seen["before"]}
        assert {*seen["after"]} - {*seen["before"]} == {
            "notes_get-env",
            "tracker_whoami",
        }
        assert seen["used"] == [f"token-of-{name}"] * 2 + [f"{name}@tracker"] * 2
        assert seen["complaints"] == []
        shown = written + "".join(seen["pages"])
        assert not any(secret in shown for secret in ["token-of-", *tokens])
    assert "NOTES_TOKEN" not in people["grace"]["pages"][-1]
    assert "another account" in people["ada"]["pages"][-1]
