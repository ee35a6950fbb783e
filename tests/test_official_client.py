"""The official Python client, against real processes."""

import pytest

from tests.support import SAMPLE
from tests.support.official_client import connect

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(
    ("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")]
)
async def test_tools_resources_and_prompts(transport, mode, version, anyio_backend):
    async with connect(SAMPLE, transport, anyio_backend, mode=mode) as client:
        assert client.protocol_version == version
        assert client.server_info.name == "sample"

        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["add"].description == "Add two numbers."
        assert tools["add"].input_schema["required"] == ["a", "b"]
        added = await client.call_tool("add", {"a": 1, "b": 2})
        assert added.structured_content == (3 if mode == "auto" else {"result": 3})
        assert (
            await client.call_tool("mirror", {"point": {"x": 1, "y": 2}})
        ).structured_content == {
            "x": 2,
            "y": 1,
        }
        assert (await client.call_tool("picture")).content[0].data == "iVBORw=="
        assert (await client.call_tool("add", {"a": 1})).is_error

        seen = []

        async def on_progress(progress, total, message):
            seen.append((progress, total, message))

        assert (
            await client.call_tool("count", {"steps": 2}, progress_callback=on_progress)
        ).content[0].text == "hello"

        assert [str(one.uri) for one in (await client.list_resources()).resources] == [
            "text://motd",
            "blob://logo",
        ]
        assert (await client.list_resource_templates()).resource_templates[
            0
        ].uri_template == "point://{x}/{y}"
        assert (await client.read_resource("text://motd")).contents[
            0
        ].text == "Be kind."
        assert (await client.read_resource("blob://logo")).contents[
            0
        ].blob == "iVBORw=="
        assert (await client.read_resource("point://3/4")).contents[
            0
        ].text == '{"x":3,"y":4}'

        assert [prompt.name for prompt in (await client.list_prompts()).prompts] == [
            "review"
        ]
        prompt = await client.get_prompt("review", {"code": "pass"})
        assert prompt.messages[0].content.text == "Review this Python: pass"
        assert sorted(seen) == [(1, 2, "step 1"), (2, 2, "step 2")]
