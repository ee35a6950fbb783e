"""One worker of a server that people sign in to, whose clock a tool can move."""

import os
import time
from hashlib import sha256
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from arbormcp import Context, HTTPConfig, Server
from arbormcp._auth.login import documents
from arbormcp.auth import Login
from arbormcp.http import Client

PROVIDER, MOUNT = os.environ["PROVIDER"], os.environ["MOUNT"]
SKIPS = Path(os.environ["SKIPS"])  # shared by the workers; a byte for each skip

server = Server("Orders", "1.0.0")
login = Login(
    PROVIDER,
    os.environ["CLIENT_ID"],
    os.environ["CLIENT_SECRET"],
    resource=os.environ["RESOURCE"],
    allow=lambda claims: ["read", "write"] if claims["sub"] == "ada" else None,
    advertise=["read"],
)


@server.tool(scopes=["read"])
async def whoami(ctx: Context) -> dict:
    token = await login.token(ctx)
    async with Client(PROVIDER, headers={"Authorization": f"Bearer {token}"}) as api:
        person = await api.get("/me")
    return {
        "sub": person["sub"],
        "scopes": sorted(ctx.principal.scopes),
        "upstream": sha256(token.encode()).hexdigest(),
    }


@server.tool(scopes=["write"])
async def refund() -> dict:
    return {"refunded": True}


@server.tool
async def age() -> dict:
    """Makes every access token expire."""
    SKIPS.write_bytes(SKIPS.read_bytes() + b".")
    return {}


async def resolve(host):
    return ["127.0.0.1"]


if __name__ == "__main__":
    real_time = time.time
    time.time = lambda: real_time() + 601 * SKIPS.stat().st_size
    # The clients' metadata documents are on loopback.
    documents.resolve, documents.is_public = resolve, "127.0.0.1".__eq__
    # As on a public address, where no Origin is allowed unless it is listed.
    config = HTTPConfig(auth=login, allowed_origins=["https://app.example.com"])
    if MOUNT:
        app = server.http_app(config)
        routes = [Mount(MOUNT, app)]
        host = Starlette(routes=routes, lifespan=app.lifespan)
        uvicorn.run(host, host="127.0.0.1", port=int(os.environ["PORT"]))
    else:
        server.run(http=config)
