"""A server at a URL, over Streamable HTTP."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import anyio
import httpx
import msgspec

from arbormcp._client.base import Json
from arbormcp._declare.arguments import _headers as mirrored_arguments
from arbormcp._log.redaction import add_secret
from arbormcp._support.settings import setting
from arbormcp._wire.errors import Error, RPCError
from arbormcp._wire.headers import wrap

from .options import UsageError
from .session import MAX_MESSAGE_BYTES, TOO_LARGE, Session

CONNECT_SECONDS = 30
GOODBYE_SECONDS = 2


@asynccontextmanager
async def connect(url: str) -> AsyncIterator["HTTPLink"]:
    # Uncompressed, so that the size limit counts what is kept.
    headers = {
        "Accept": "application/json, text/event-stream",
        "Accept-Encoding": "identity",
    }
    if key := setting("MCP_API_KEY", str, ""):
        if not (key.isascii() and key.isprintable()):
            raise UsageError("MCP_API_KEY must be printable ASCII.")
        add_secret(key)
        headers["Authorization"] = f"Bearer {key}"
    async with httpx.AsyncClient(
        headers=headers, timeout=httpx.Timeout(None, connect=CONNECT_SECONDS)
    ) as http:
        try:
            yield HTTPLink(http, url)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol):
            raise UsageError(
                "Write the URL like https://mcp.example.com/mcp."
            ) from None
        except httpx.HTTPError as error:
            host = httpx.URL(url).netloc.decode()
            raise Error(
                f"The connection to {host} failed: {str(error) or type(error).__name__}"
            ) from None
        finally:
            if "Mcp-Session-Id" in http.headers:
                with (
                    anyio.move_on_after(GOODBYE_SECONDS, shield=True),
                    suppress(httpx.HTTPError),
                ):
                    async with http.stream("DELETE", url):
                        pass


class HTTPLink:
    def __init__(self, http: httpx.AsyncClient, url: str) -> None:
        self._http = http
        self._url = url

    async def exchange(self, message: Json, session: Session) -> Json | None:
        headers = {"Content-Type": "application/json"}
        self._http.headers.pop("MCP-Protocol-Version", None)
        if message.get("method") != "initialize":
            self._http.headers["MCP-Protocol-Version"] = session.revision.version
        if session.revision.stateless:
            headers |= _routing_headers(message, session.input_schema)
        body = msgspec.json.encode(message)
        async with self._http.stream(
            "POST", self._url, content=body, headers=headers
        ) as response:
            if (
                message.get("method") == "initialize"
                and "Mcp-Session-Id" in response.headers
            ):
                self._http.headers["Mcp-Session-Id"] = response.headers[
                    "Mcp-Session-Id"
                ]
            if not response.is_success:
                raise await _refusal(response)
            if "id" in message and "method" in message:
                async with aclosing(_messages(response)) as messages:
                    async for received in messages:
                        if await session.is_reply(received, message):
                            return received
        return None


def _routing_headers(message: Json, input_schema: Json) -> dict[str, str]:
    headers = {"Mcp-Method": message["method"]}
    if message["method"] == "tools/call":
        headers["Mcp-Name"] = wrap(message["params"]["name"])
        for name, path in mirrored_arguments(input_schema, "The tool's schema"):
            value = message["params"]["arguments"]
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                text = (
                    value
                    if isinstance(value, str)
                    else msgspec.json.encode(value).decode()
                )
                headers[f"Mcp-Param-{name}"] = wrap(text)
    return headers


async def _refusal(response: httpx.Response) -> Error:
    status = response.status_code
    text = f"The server answered {status} {httpx.codes.get_reason_phrase(status)}."
    if response.is_redirect:  # not followed: the key is for this address alone
        return Error(
            f"{text} It points to {response.headers.get('Location')}; use that URL if you trust it."
        )
    with suppress(Error, KeyError, TypeError, ValueError):
        async for received in _messages(response):
            text += f" {received['error']['message']}"
    if status == 401:
        return Error(
            f"{text} This command sends the value of MCP_API_KEY as the bearer token."
        )
    return RPCError(
        status,
        text
        + " MCP is usually at the path /mcp."
        * (status in (404, 405) and "/mcp" not in text),
    )


async def _messages(response: httpx.Response) -> AsyncGenerator[Json, None]:
    """Not by httpx's lines, which are unbounded and also end at U+2028."""
    kind = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if kind not in ("application/json", "text/event-stream"):
        raise Error(
            f"The server answered with {kind or 'no content'}, not MCP. MCP is usually at /mcp."
        )
    line, data = bytearray(), bytearray()
    async for chunk in response.aiter_raw():
        *ended, rest = chunk.split(b"\n") if kind == "text/event-stream" else [chunk]
        for piece in ended:
            line += piece
            if line.startswith(b"data:"):
                data += line[5:]
            elif not line.rstrip(b"\r"):
                if data.strip():
                    yield msgspec.json.decode(data)
                data.clear()
            line.clear()
        line += rest
        if len(line) + len(data) > MAX_MESSAGE_BYTES:
            raise Error(TOO_LARGE)
    if kind == "application/json":
        yield msgspec.json.decode(line)
