"""An entry whose headers come from a command."""

import json
import shlex
import sys

import pytest

from arbormcp import Client, StartupError
from arbormcp._server.from_config import server_from
from tests.support import serving_http
from tests.support.commands import SAMPLE_SERVER, write

pytestmark = pytest.mark.anyio

KEY = "the-key-that-the-server-takes"
# Its first key has expired.
HELPER = f"""
    import json, os
    is_first = not os.path.exists("runs")
    with open("runs", "a") as runs:
        print(os.environ["CLAUDE_CODE_MCP_SERVER_NAME"], file=runs)
    print(json.dumps({{"Authorization": "Bearer " + ("old" if is_first else "{KEY}")}}))
"""


@pytest.fixture(scope="module")
def url():
    env = {"MCP_API_KEY": KEY, "MCP_AUTH_DISABLED": "false"}
    with serving_http("-m", "arbormcp", "run", SAMPLE_SERVER, env=env) as web:
        yield web.url


def gateway(folder, url, helper):
    write(folder / "print headers.py", helper)
    entry = {
        "url": url,
        "headers": {"Authorization": "Bearer replaced"},
        "headersHelper": shlex.join([sys.executable, "print headers.py"]),
        "required": True,
    }
    path = write(folder / ".mcp.json", json.dumps({"mcpServers": {"far": entry}}))
    return server_from(path)


async def test_it_runs_again_only_after_a_refusal(tmp_path, url):
    async with Client(gateway(tmp_path, url, HELPER)) as client:
        assert await client.list_tools()
        for _ in range(3):
            assert await client.read_resource("sample://logo")
    assert (tmp_path / "runs").read_text().split() == ["far", "far"]


@pytest.mark.parametrize(
    ("helper", "words"),
    [
        ("raise SystemExit(4)", "status 4"),
        ("print('private')", "JSON object"),
        ("""print('{"A": "private\\\\nB: b"}')""", "JSON object"),
        ("while True: print('private' * 1000)", "over 1 MiB"),
    ],
)
async def test_a_failure_is_named_without_the_output(tmp_path, url, helper, words):
    with pytest.raises(StartupError, match=f"headersHelper .*{words}") as raised:
        async with gateway(tmp_path, url, helper).running():
            pass
    assert "private" not in str(raised.value)
