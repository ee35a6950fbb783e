from pathlib import Path

from tests.support import call, serving_http
from tests.support.issuer import AUDIENCE, bearer

GUARDED = Path(__file__).with_name("guarded_server.py")
READER = bearer("reader-key-0123456789")
ADMIN = bearer("admin-key-0123456789")


def guarded(backend, issuer=None, **env):
    if issuer is not None:
        env |= {"MCP_OAUTH_ISSUER": issuer.url, "MCP_OAUTH_AUDIENCE": AUDIENCE}
    return serving_http(GUARDED, env={"MCP_BACKEND": backend, **env})


def whoami(web, headers):
    response = web.ask(call("whoami"), headers)
    assert response.status_code == 200, response.text
    return response.json()["result"]["structuredContent"]
