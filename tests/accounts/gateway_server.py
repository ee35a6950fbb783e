"""A gateway that takes people's own credentials in every place that can."""

import os
from typing import Annotated

from fastapi import FastAPI, Header

from arbormcp import Context, Depends, Remote, Server
from arbormcp.auth import CallerLogin, CallerSecret
from tests.gateway.rig import scripted, scripted_command

token = CallerSecret("NOTES_TOKEN", description="From <Settings> in the notes app.")
api = FastAPI()
server = Server("Front door")


@api.get("/key", operation_id="key")
async def key(x_key: Annotated[str, Header(include_in_schema=False)]) -> str:
    return x_key[::-1]


@server.tool
async def backwards(secret: Annotated[str, Depends(token)]) -> str:
    return secret[::-1]


@server.tool
async def bare(secret: Annotated[str, token], again: str = token) -> bool:
    return secret == again


@server.tool
async def crash(ctx: Context) -> str:
    raise RuntimeError(f"It was refused with {await CallerSecret('OTHER')(ctx)}")


if program := os.environ.get("PUBLISHED"):
    published = Remote(["node", program, "stdio"], env={"TOKEN": token})
    # Of its other tools, one would fetch a file from the internet.
    server.mount(published, "notes", include=["get-env"])
else:
    resources = {"resources/list": {"resources": [{"name": "n", "uri": "notes://n"}]}}
    server.mount(scripted(resources, env={"TOKEN": token}), "notes")
server.mount(Remote([*scripted_command(), CallerSecret("WORD")]), "wordy")
pair = {"USER": CallerSecret("DB_USER"), "PASSWORD": CallerSecret("DB_PASSWORD")}
server.mount(scripted(env=pair), "db")
server.mount(Server.from_openapi(api, headers={"X-Key": token}), "api")
server.mount(Remote(os.environ["TRACKER"], auth=CallerLogin()), "tracker")
registered = CallerLogin(client_id="ours", client_secret="the client's secret")
server.mount(Remote(os.environ["BANK"], auth=registered), "bank")
server.mount(Remote(os.environ["BANK"], auth=CallerSecret("BANK_KEY")), "keyed")
server.run()
