"""What the conformance suite runs for each client scenario: `client_driver.py URL`."""

import json
import os
import sys
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import anyio

from arbormcp.client import BrowserLogin, Client, ClientCredentials, EnterpriseLogin

# The suite expects this id, and never fetches it.
METADATA_URL = "https://conformance-test.local/client-metadata.json"


def browse(url):
    """A user who consents at once: the suite's page redirects without asking."""
    while url:
        parts = urlsplit(url)
        assert parts.hostname in ("localhost", "127.0.0.1")
        connection = HTTPConnection(parts.netloc, timeout=30)
        connection.request("GET", f"{parts.path}?{parts.query}")
        url = connection.getresponse().getheader("Location")
        connection.close()


def answer(question):
    """Leaves every field that has a default to the client."""
    fields = question.get("requestedSchema", {}).get("properties", {})
    return {name: True for name, field in fields.items() if "default" not in field}


def issuer_named_by(url):
    """Some scenarios give a secret, and leave out whose it is. A user would know."""
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc, timeout=30)
    connection.request("GET", "/.well-known/oauth-protected-resource" + parts.path)
    with closing(connection):
        return json.load(connection.getresponse())["authorization_servers"][0]


def auth_for(url, scenario, context, folder):
    client = {name: context.get(name) for name in ("client_id", "client_secret")}
    if client["client_secret"]:
        client["issuer"] = context.get("issuer") or issuer_named_by(url)
    if scenario.startswith("auth/client-credentials"):
        return ClientCredentials(**client, private_key=context.get("private_key_pem"))
    if scenario == "auth/enterprise-managed-authorization":
        return EnterpriseLogin(
            **client,
            provider=context["idp_issuer"],
            provider_client_id=context["idp_client_id"],
            id_token=context["idp_id_token"],
        )
    if not scenario.startswith("auth/"):
        return None
    return BrowserLogin(
        token_file=f"{folder}/tokens.json",
        **client,
        client_metadata_url=METADATA_URL,
        open_browser=browse,
    )


def arguments_for(tool):
    samples = {"number": 2, "integer": 2, "string": "text", "boolean": True}
    properties = tool.input_schema.get("properties", {})
    required = tool.input_schema.get("required", ())
    return {name: samples.get(properties[name].get("type")) for name in required}


async def main(url, scenario, context, folder):
    auth = auth_for(url, scenario, context, folder)
    async with Client(url, auth=auth, answers=answer) as client:
        tools = await client.list_tools()
        if scenario == "json-schema-ref-no-deref":
            return
        calls = [
            {"name": tool.name, "arguments": arguments_for(tool)} for tool in tools
        ]
        async with anyio.create_task_group() as group:
            for call in context.get("toolCalls", calls):
                group.start_soon(client.call_tool, call["name"], call["arguments"])
        if scenario == "http-standard-headers":
            for resource in await client.list_resources():
                await client.read_resource(resource.uri)
            for prompt in await client.list_prompts():
                await client.get_prompt(prompt.name)


if __name__ == "__main__":
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    backend = os.environ.get("MCP_BACKEND", "asyncio")
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, sys.argv[-1], scenario, context, folder, backend=backend)
