"""ContextForge in front of the server at BENCH_BEHIND, whose `add` becomes `bench-add`.

It is set as its tuning guide advises, and checks no caller. With sessions of its own
it keeps its session at the server too, which is its fastest way.
"""

import os
import secrets

import httpx
import uvicorn
import uvloop

from benches.peers.tools import UVICORN

ADMIN = "admin@example.com"
ON = "USE_STATEFUL_SESSIONS DISABLE_ACCESS_LOG SSRF_ALLOW_LOCALHOST"
OFF = """
    AUTH_REQUIRED MCP_REQUIRE_AUTH RATE_LIMITING_ENABLED RATE_LIMITING_REDIS_ENABLED
    COMPRESSION_ENABLED CORRELATION_ID_ENABLED SECURITY_HEADERS_ENABLED PLUGINS_ENABLED
    AUDIT_TRAIL_ENABLED STRUCTURED_LOGGING_DATABASE_ENABLED TOKEN_USAGE_LOGGING_ENABLED
    DB_METRICS_RECORDING_ENABLED METRICS_AGGREGATION_ENABLED ENABLE_METRICS
    OBSERVABILITY_ENABLED OTEL_ENABLE_OBSERVABILITY CPEX_CONTROL_TELEMETRY_ENABLED
    MCPGATEWAY_CATALOG_ENABLED MCPGATEWAY_A2A_ENABLED LLMCHAT_ENABLED
"""
SECRETS = """
    JWT_SECRET_KEY AUTH_ENCRYPTION_SECRET CSRF_SECRET_KEY BASIC_AUTH_PASSWORD
    PLATFORM_ADMIN_PASSWORD DEFAULT_USER_PASSWORD
"""


def without_key(app):
    """The load's key is none of ContextForge's, which would refuse it."""

    async def serve(scope, receive, send):
        scope["headers"] = [h for h in scope["headers"] if h[0] != b"authorization"]
        await app(scope, receive, send)

    return serve


async def main():
    from mcpgateway.main import app
    from mcpgateway.utils.create_jwt_token import create_jwt_token

    server = {
        "name": "bench",
        "url": os.environ["BENCH_BEHIND"],
        "transport": "STREAMABLEHTTP",
        "auth_type": "bearer",
        "auth_token": os.environ["BENCH_KEY"],
        "visibility": "public",
    }
    token = await create_jwt_token({"sub": ADMIN, "is_admin": True, "teams": None})
    admin = httpx.AsyncClient(
        transport=httpx.ASGITransport(app), headers={"Authorization": f"Bearer {token}"}
    )
    async with app.router.lifespan_context(app), admin:
        response = await admin.post("http://localhost/gateways", json=server)
        assert response.is_success, response.text
        options = {"port": int(os.environ["PORT"]), "lifespan": "off", **UVICORN}
        await uvicorn.Server(uvicorn.Config(without_key(app), **options)).serve()


if __name__ == "__main__":
    os.chdir(os.environ["BENCH_FOLDER"])  # for its SQLite file
    os.environ |= dict.fromkeys(ON.split(), "true")
    os.environ |= dict.fromkeys(OFF.split(), "false")
    os.environ |= {name: secrets.token_urlsafe(48) for name in SECRETS.split()}
    os.environ |= {"CACHE_TYPE": "memory", "PLATFORM_ADMIN_EMAIL": ADMIN}
    uvloop.run(main())
