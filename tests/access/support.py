from pathlib import Path

from tests.access.issuer import AUDIENCE, bearer
from tests.support import call, serving_http

HERE = Path(__file__).parent
READER = bearer("reader-key-0123456789")
ADMIN = bearer("admin-key-0123456789")


def guarded(backend, issuer=None, **env):
    if issuer is not None:
        env |= {"MCP_OAUTH_ISSUER": issuer.url, "MCP_OAUTH_AUDIENCE": AUDIENCE}
    return serving_http(HERE / "guarded.py", env={"MCP_BACKEND": backend, **env})


def whoami(web, headers):
    response = web.ask(call("whoami"), headers)
    assert response.status_code == 200, response.text
    return response.json()["result"]["structuredContent"]
