"""A server on the official SDK, which is its own authorization server.

Anyone may sign in under any name. A refresh token works once. A test reads and changes
`state` at /state.
"""

import os
import secrets
import time

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse

PORT = int(os.environ["PORT"])
ORIGIN = f"http://127.0.0.1:{PORT}"
FORM = """<meta name="viewport" content="width=device-width"><form method="post">
<input name="account"><button>Sign in</button></form>"""

state = {
    "lifetime": 3600,
    "registered": 0,
    "refreshed": [],
    "revoked": [],
    "issued": [],
}
clients, visits, codes, access_tokens, refresh_tokens = {}, {}, {}, {}, {}


def issue(client, granted):
    access, refresh = secrets.token_hex(), secrets.token_hex()
    whose = {
        "client_id": client.client_id,
        "scopes": granted.scopes,
        "resource": granted.resource,
        "subject": granted.subject,
    }
    access_tokens[access] = AccessToken(token=access, **whose)
    refresh_tokens[refresh] = RefreshToken(token=refresh, **whose)
    state["issued"] += access, refresh
    return OAuthToken(
        access_token=access, refresh_token=refresh, expires_in=state["lifetime"]
    )


def forget(tokens, person):
    for token in [one for one in tokens if tokens[one].subject == person]:
        del tokens[token]


class Issuer:
    async def get_client(self, client_id):
        return clients.get(client_id)

    async def register_client(self, client_info):
        clients[client_info.client_id] = client_info
        state["registered"] += 1

    async def authorize(self, client, params):
        visit = secrets.token_hex()
        visits[visit] = client, params
        return f"{ORIGIN}/sign-in?visit={visit}"

    async def load_authorization_code(self, client, authorization_code):
        return codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, authorization_code):
        return issue(client, authorization_code)

    async def load_refresh_token(self, client, refresh_token):
        return refresh_tokens.get(refresh_token)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        del refresh_tokens[refresh_token.token]
        state["refreshed"].append(refresh_token.subject)
        return issue(client, refresh_token)

    async def load_access_token(self, token):
        return access_tokens.get(token)

    async def revoke_token(self, token):
        state["revoked"].append(token.subject)
        forget(access_tokens, token.subject)
        forget(refresh_tokens, token.subject)


server = MCPServer(
    "tracker",
    log_level="WARNING",
    auth_server_provider=Issuer(),
    auth=AuthSettings(
        issuer_url=ORIGIN,
        resource_server_url=f"{ORIGIN}/mcp",
        validate_token_resource=True,
        required_scopes=["issues"],
        client_registration_options={"enabled": True},
        revocation_options={"enabled": True},
    ),
)


@server.tool()
def whoami() -> str:
    return get_access_token().subject


@server.custom_route("/sign-in", ["GET", "POST"])
async def sign_in(request):
    if request.method == "GET":
        return HTMLResponse(FORM)
    client, asked = visits.pop(request.query_params["visit"])
    answer = {"error": "access_denied"}
    if account := (await request.form()).get("account"):
        answer = {"code": secrets.token_hex()}
        codes[answer["code"]] = AuthorizationCode(
            **asked.model_dump(exclude={"state"}) | answer,
            expires_at=time.time() + 60,
            client_id=client.client_id,
            subject=account,
        )
    back = construct_redirect_uri(str(asked.redirect_uri), state=asked.state, **answer)
    return RedirectResponse(back, 303)


@server.custom_route("/state", ["POST"])
async def change_state(request):
    changes = await request.json()
    state["lifetime"] = changes.get("lifetime", state["lifetime"])
    forget(access_tokens, changes.get("expire"))
    forget(refresh_tokens, changes.get("ban"))
    if changes.get("forget_clients"):
        clients.clear()
    return JSONResponse(state)


@server.custom_route("/healthz", ["GET"])
async def health(request):
    return JSONResponse({})


server.run("streamable-http", host="127.0.0.1", port=PORT)
