"""The proxy recipe's server, settings, command and nginx file work together."""

import json
import os
import shutil
import ssl
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support import (
    PATIENCE,
    ROOT,
    Child,
    call,
    events,
    free_port,
    headers_for,
    request,
    wait_until,
)
from tests.test_docs import DOCS, blocks_of, shell

BLOCKS = blocks_of(DOCS / "recipes" / "proxy.md")
MIB = 1024 * 1024

MAIN_CONFIG = """
user root;  # ignored for anyone else
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    include mcp.conf;
}
"""


def block(language, holding=""):
    """From the recipe, with `localhost` for the public name."""
    [text] = [text for kind, text in BLOCKS if kind == language and holding in text]
    return text.replace("mcp.example.com", "localhost")


@contextmanager
def running_nginx(folder, port, upstream_port):
    program = shutil.which("nginx") or shutil.which(ROOT / ".tools/nginx/bin/nginx")
    if program is None:
        assert not os.environ.get("CI"), "CI must have nginx"
        pytest.skip("nginx is not installed")
    made = shell(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        "-subj /CN=localhost -addext subjectAltName=DNS:localhost "
        "-config /dev/null -keyout privkey.pem -out fullchain.pem",
        folder,
    )
    assert made.returncode == 0, made.stdout
    config = block("nginx").replace("/etc/ssl/mcp", str(folder))
    config = config.replace(":8080;", f":{upstream_port};")
    config = config.replace("listen 443", f"listen 127.0.0.1:{port}")
    (folder / "mcp.conf").write_text(config)
    (folder / "nginx.conf").write_text(MAIN_CONFIG)
    command = [program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as nginx:
        try:
            yield
        finally:
            nginx.kill()


@pytest.fixture
def site(tmp_path):
    """A client of the proxy, and the server's process."""
    (tmp_path / "server.py").write_text(block("python"))
    shell(block("sh", "cat > mcp.env"), tmp_path)
    env = dict(line.split("=") for line in (tmp_path / "mcp.env").read_text().split())
    port = free_port()
    env |= {"MCP_HTTP_HOST": "127.0.0.1", "PORT": free_port()}
    command = json.loads(block("dockerfile").partition("CMD")[2])
    command[command.index("server.py")] = tmp_path / "server.py"
    with (
        running_nginx(tmp_path, port, env["PORT"]),
        Child("-m", *command, env=env) as server,
        httpx.Client(
            base_url=f"https://localhost:{port}",
            headers={"Authorization": f"Bearer {env['MCP_API_KEY']}"},
            verify=ssl.create_default_context(cafile=tmp_path / "fullchain.pem"),
            timeout=PATIENCE,
            trust_env=False,
        ) as web,
    ):
        web.headers["Accept"] = "application/json, text/event-stream"

        def is_ready():
            assert server.process.poll() is None, server.stderr
            with suppress(httpx.TransportError):
                return web.get("/readyz").status_code == 200

        wait_until(is_ready, "the server, through nginx")
        yield web, server


def test_the_recipe(site, tmp_path):
    web, server = site

    def status(message, **headers):
        headers = headers_for(message) | headers
        return web.post("/mcp", json=message, headers=headers).status_code

    def counting(to):
        message = call("count", {"to": to}, meta={"progressToken": 1})
        return web.stream("POST", "/mcp", json=message, headers=headers_for(message))

    trying = block("sh", "arbormcp call").partition("\n")[2]  # all but curl
    trying = trying.replace("https://localhost", str(web.base_url).rstrip("/"))
    done = shell(f"export SSL_CERT_FILE=fullchain.pem no_proxy=*\n{trying}", tmp_path)
    assert done.stdout.endswith("Done.\n"), done.stdout

    listing = request("tools/list")
    assert status(listing, Authorization="Bearer wrong") == 401
    assert status(listing, Host="other.example") == 403
    assert status(listing, Origin="https://other.example") == 403
    assert status(request("tools/list", meta={"pad": "x" * 3 * MIB})) == 200
    assert status(request("tools/list", meta={"pad": "x" * 4 * MIB})) == 413

    # A proxy that buffered would hold this back for far longer than the test waits.
    with counting(500) as response:
        assert next(events(response))["params"]["progress"] == 1

    with counting(2) as response:
        stream = events(response)
        next(stream)
        server.process.terminate()
        assert list(stream)[-1]["result"]["content"][0]["text"] == "Done."
    assert server.wait() == 0
    assert status(listing) == 502
