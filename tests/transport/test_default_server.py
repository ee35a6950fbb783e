"""Which HTTP server runs when none is named."""

import ssl

import httpx
import pytest

from tests.support import KEY, PATIENCE, Child, free_port
from tests.support.fleet import HOSTS

SCRIPT = """
import sys
from arbormcp import Server

sys.modules.update(dict.fromkeys(sys.argv[1:]))  # as if these were not installed
server = Server("plain")

@server.route("/servers", public=True)
async def servers() -> list[str]:
    return [name for name in ("hypercorn", "uvicorn") if name in sys.modules]

server.run()
"""


@pytest.mark.parametrize(
    ("env", "missing", "tls", "expected"),
    [
        ({}, [], False, "uvicorn"),
        ({}, ["httptools"], False, "hypercorn"),
        ({}, [], True, "hypercorn"),
        ({"MCP_BACKEND": "trio"}, [], False, "uvicorn"),
        ({"MCP_BACKEND": "trio"}, ["httptools"], False, "hypercorn"),
        (HOSTS["uvicorn-trio"], ["httptools", "uvloop"], False, "uvicorn"),
        ({"MCP_HTTP_SERVER": "hypercorn"}, [], False, "hypercorn"),
        ({"MCP_HTTP_SERVER": "uvicorn"}, [], True, "uvicorn"),
        ({"MCP_HTTP_SERVER": "uvicorn"}, ["httptools"], False, "uvicorn"),
    ],
)
def test_the_fastest_that_can_serve(env, missing, tls, expected, certificate, tmp_path):
    (script := tmp_path / "plain.py").write_text(SCRIPT)
    port = free_port()
    env = env | {"MCP_TRANSPORT": "http", "MCP_API_KEY": KEY}
    env |= {"MCP_HTTP_HOST": "127.0.0.1", "PORT": port}
    if tls:
        env |= {"MCP_TLS_CERTFILE": certificate[0], "MCP_TLS_KEYFILE": certificate[1]}
    trust = ssl.create_default_context(cafile=certificate[0])
    trust.check_hostname = False
    origin = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
    with Child(script, *missing, env=env) as child:
        child.logged(origin)
        reply = httpx.get(f"{origin}/servers", verify=trust, timeout=PATIENCE)
    assert reply.json() == [expected]
