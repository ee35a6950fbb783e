"""What a newcomer gets wrong, and whether the answer leads on."""

import json
import sys

import pytest

from tests.support import ROOT, Child, call, text_of
from tests.support.commands import EXAMPLES, RUN, arbormcp, complaint, output, write

NOTES = EXAMPLES / "notes.py"


def test_a_misspelt_flag_gets_the_right_one():
    line = complaint("run", NOTES, "--transprot", "http", status=2)
    assert "did you mean --transport?" in line


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("from fastapi import FastAPI\napi = FastAPI()", "write main.py:api."),
        ("from mcp.server import MCPServer\nmcp = MCPServer('a')", "Add --compat."),
    ],
    ids=["fastapi", "official"],
)
def test_a_file_of_another_kind_is_told_its_way_in(tmp_path, source, advice):
    write(tmp_path / "main.py", source)
    assert complaint("run", "main.py", cwd=tmp_path).endswith(advice)


def test_advice_about_a_tool_named_like_a_secret_is_whole(tmp_path):
    source = """
        import arbormcp
        server = arbormcp.Server("a")

        @server.tool(timeout=-1)
        def reset_password(): ...
    """
    write(tmp_path / "main.py", source)
    line = complaint("run", "main.py", cwd=tmp_path)
    assert line.endswith(
        "`reset_password`: timeout= takes a positive number of seconds."
    )


def test_a_slow_failure_to_start_is_not_repeated(tmp_path):
    source = """
        import anyio, arbormcp

        async def lifespan():
            with open("starts", "a") as starts:
                starts.write("x")
            await anyio.sleep(0.3)
            raise OSError("no database")
            yield

        server = arbormcp.Server("a", lifespan=lifespan)
    """
    write(tmp_path / "server.py", source)
    done = arbormcp("list", "server.py", cwd=tmp_path)
    assert done.returncode == 3
    assert done.stderr.splitlines()[-1].endswith("no database")
    assert (tmp_path / "starts").read_text() == "x"


def test_check_says_that_it_left_out_remote_tools(tmp_path):
    source = """
        import arbormcp
        server = arbormcp.Server("a")
        server.tool(lambda: 1, name="own")
        server.mount(arbormcp.Remote(["never-started"]), "far")
    """
    said = output("check", write(tmp_path / "server.py", source))
    assert "Remote servers were not started" in said


@pytest.mark.parametrize("file", ["missing.pem", NOTES], ids=["missing", "no-pem"])
def test_unusable_certificates_get_one_line(file):
    env = {"SSL_CERT_FILE": file}
    line = complaint("list", "https://127.0.0.1:1/mcp", env=env, status=3)
    assert line.endswith("Check SSL_CERT_FILE.")


@pytest.mark.parametrize(
    "sign_in",
    [
        {
            "MCP_OAUTH_ISSUER": "https://127.0.0.1:1",
            "MCP_OAUTH_AUDIENCE": "http://127.0.0.1:2/mcp",
        },
        {
            "MCP_LOGIN_PROVIDER": "https://127.0.0.1:1",
            "MCP_LOGIN_CLIENT_ID": "an-app",
            "MCP_LOGIN_CLIENT_SECRET": "the-secret-of-an-app",
            "MCP_LOGIN_RESOURCE": "http://127.0.0.1:2/mcp",
            "MCP_LOGIN_ALLOW": "sub=1",
            "MCP_STATE_KEY": "0123456789abcdef" * 4,
        },
    ],
    ids=["oauth", "login"],
)
def test_unusable_certificates_stop_a_server_that_needs_its_issuer(sign_in):
    http = {"MCP_TRANSPORT": "http", "MCP_HTTP_HOST": "127.0.0.1", "PORT": "0"}
    env = sign_in | http | {"SSL_CERT_FILE": "missing.pem"}
    assert complaint("run", NOTES, env=env).endswith("Check SSL_CERT_FILE.")


def test_a_project_in_this_folder_needs_no_cd(tmp_path):
    said = output("new", ".", "--source", ROOT, cwd=tmp_path)
    assert " here. Try it:\n\n  arbormcp call" in said


def test_a_slow_required_server_is_named_and_trusts_our_certificates(tmp_path):
    source = """
        import os, time, arbormcp
        while not os.path.exists("may-start"):
            time.sleep(0.02)
        server = arbormcp.Server("slow")
        server.tool(lambda: os.environ["NODE_EXTRA_CA_CERTS"], name="trusted")
        server.run()
    """
    script = write(tmp_path / "slow.py", source)
    entry = {"command": sys.executable, "args": [script.name], "required": True}
    file = write(tmp_path / "mcp.json", json.dumps({"mcpServers": {"slow": entry}}))
    with Child(*RUN, file, env={"NODE_EXTRA_CA_CERTS": "company.pem"}) as gateway:
        try:
            gateway.logged("Waiting for slow, which is required")
        finally:
            write(tmp_path / "may-start", "")
        assert text_of(gateway.ask(call("slow_trusted"))) == "company.pem"
