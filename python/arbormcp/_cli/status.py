"""`arbormcp status`: the servers behind a running gateway, as a table."""

from argparse import Namespace
from contextlib import aclosing
from urllib.parse import urlsplit

import anyio
import httpx
import msgspec
from msgspec import Struct

from arbormcp._client.oauth.browser import StoredLogin
from arbormcp._wire.errors import Error

from .session import credentials_for, remote_at
from .terminal import counted, one_line, print_json

_HEADINGS = ("SERVER", "STATE", "TOOLS", "CONNECTIONS", "RESTARTS", "CONTRACT")
_REFUSALS = {
    401: "The server wants a key. Put one with the scope 'status' in MCP_CLIENT_KEY.",
    403: "This needs a key with the scope 'status', in MCP_CLIENT_KEY.",
    404: "The server has no /statusz. Give the URL of an arbormcp server.",
}


class _Difference(Struct):
    verdict: str
    text: str


class _Contract(Struct):
    differences: list[_Difference]
    accept: str


class _Server(Struct):
    state: str
    error: str | None = None
    tools: int = 0
    connections: int = 0
    restarts: int = 0
    contract: _Contract | None = None

    @property
    def needs_attention(self) -> bool:
        differences = self.contract.differences if self.contract else ()
        is_broken = any(one.verdict == "breaks" for one in differences)
        return self.state == "down" or is_broken


class _Status(Struct):
    servers: dict[str, _Server]


def main(options: Namespace) -> int:
    """Exits with 1 if a server is down, or has broken its contract."""
    body = anyio.run(_fetch, options.url, options.timeout)
    try:
        servers = msgspec.json.decode(body, type=_Status).servers
    except msgspec.DecodeError:
        raise Error("The answer is no status. Check the URL.") from None
    if options.json:
        print_json(msgspec.json.decode(body))
    elif servers:
        _print_table(servers)
        _print_details(servers)
    else:
        print("No server is mounted.")
    return int(any(server.needs_attention for server in servers.values()))


async def _fetch(typed: str, timeout: float) -> bytes:
    url = urlsplit(str(remote_at(typed, None).url))
    base = url.path.rstrip("/").removesuffix("/statusz").removesuffix("/mcp")
    # A sign-in is stored under the endpoint's URL, whose path need not end in /mcp.
    for path in (url.path, base, f"{base}/mcp"):
        endpoint = url._replace(path=path).geturl()
        if await StoredLogin().exists(endpoint):
            break
    remote = remote_at(endpoint, await credentials_for(endpoint))
    request = httpx.Request("GET", endpoint, headers=remote.headers)
    try:
        if remote.auth is not None:
            async with aclosing(remote.auth.async_auth_flow(request)) as flow:
                request = await anext(flow)
        async with httpx.AsyncClient(timeout=timeout) as client:
            address = url._replace(path=f"{base}/statusz").geturl()
            response = await client.get(address, headers=request.headers)
    except httpx.HTTPError as error:
        cause = str(error) or type(error).__name__
        raise Error(f"No answer from {remote._label}: {cause}") from None
    if (status := response.status_code) != 200:
        raise Error(_REFUSALS.get(status, f"The server answered with HTTP {status}."))
    return response.content


def _print_table(servers: dict[str, _Server]) -> None:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for name, one in servers.items():
        contract = "-"
        if one.contract is not None:
            contract = counted(len(one.contract.differences), "difference")
        cells = name, one.state, one.tools, one.connections, one.restarts, contract
        rows.append(tuple(one_line(str(cell)) for cell in cells))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _print_details(servers: dict[str, _Server]) -> None:
    for name, server in servers.items():
        lines = [f"last error: {server.error}"] if server.error else []
        if server.contract is not None and server.contract.differences:
            lines += [
                f"{one.verdict}: {one.text}" for one in server.contract.differences
            ]
            lines.append(f"to accept, run this and reload: {server.contract.accept}")
        if lines:
            print(f"\n{one_line(name)}", *map(one_line, lines), sep="\n  ")
