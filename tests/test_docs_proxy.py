"""The proxy recipe's server, settings, command and nginx file work together."""

import json
import os
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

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
    initialize,
    legacy,
    request,
    text_of,
    wait_until,
)
from tests.support.manual import DOCS, blocks_of, shell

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
def running_nginx(folder, port, config):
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
    config = config.replace("/etc/ssl/mcp", str(folder))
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
def container(tmp_path):
    """The settings of the recipe's container, and what starts it on a port."""
    (tmp_path / "server.py").write_text(block("python"))
    shell(block("sh", "cat > mcp.env"), tmp_path)
    env = dict(line.split("=") for line in (tmp_path / "mcp.env").read_text().split())
    command = json.loads(block("dockerfile").partition("CMD")[2])
    command[command.index("server.py")] = tmp_path / "server.py"
    with ExitStack() as stack:

        def start(port):
            address = {"MCP_HTTP_HOST": "127.0.0.1", "PORT": port}
            server = stack.enter_context(Child("-m", *command, env=env | address))
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}", trust_env=False
            ) as web:
                wait_until_ready(web, server)
            return server

        yield env, start


def wait_until_ready(web, server):
    def is_ready():
        assert server.process.poll() is None, server.stderr
        with suppress(httpx.TransportError):
            return web.get("/readyz").status_code == 200

    wait_until(is_ready, "the server")


@contextmanager
def proxied(folder, config, env, server):
    port = free_port()
    with (
        running_nginx(folder, port, config),
        httpx.Client(
            base_url=f"https://localhost:{port}",
            headers={"Authorization": f"Bearer {env['MCP_API_KEY']}"},
            verify=ssl.create_default_context(cafile=folder / "fullchain.pem"),
            timeout=PATIENCE,
            trust_env=False,
        ) as web,
    ):
        web.headers["Accept"] = "application/json, text/event-stream"
        wait_until_ready(web, server)
        yield web


@pytest.fixture
def site(container, tmp_path):
    """A client of the proxy, and the server's process."""
    env, start = container
    server = start(port := free_port())
    config = block("nginx", "listen").replace(":8080;", f":{port};")
    with proxied(tmp_path, config, env, server) as web:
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


def test_a_rolling_restart_fails_no_call(container, tmp_path):
    env, start = container
    env["MCP_STORE_URL"] = f"sqlite:///{tmp_path}/store.db"
    ports = {"8081": free_port(), "8082": free_port()}
    replicas = {name: start(port) for name, port in ports.items()}
    config = block("nginx", "upstream") + block("nginx", "listen").replace(
        "proxy_pass http://127.0.0.1:8080;", block("nginx", "$target")
    )
    config = config.replace("/etc/nginx", str(tmp_path))
    for name, port in ports.items():
        config = config.replace(f":{name}", f":{port}")
    done, replies = threading.Event(), []

    with (
        proxied(tmp_path, config, env, replicas["8081"]) as web,
        ThreadPoolExecutor(4) as pool,
    ):
        opened = web.post("/mcp", json=initialize())
        session = {"Mcp-Session-Id": opened.headers["mcp-session-id"]}

        def keep_calling(seconds):
            message = legacy(
                "tools/call", {"name": "count", "arguments": {"to": seconds}}
            )
            while not done.wait(0.005):
                replies.append(web.post("/mcp", json=message, headers=session))

        def let_calls_through():
            enough = len(replies) + 50
            wait_until(lambda: len(replies) > enough, "calls")

        callers = [pool.submit(keep_calling, seconds) for seconds in (0, 0, 0, 2)]
        try:
            for name, port in ports.items():
                let_calls_through()
                (flag := tmp_path / f"skip-{name}").touch()
                let_calls_through()
                replicas[name].process.terminate()
                assert replicas[name].wait() == 0
                replicas[name] = start(port)
                flag.unlink()
            let_calls_through()
        finally:
            done.set()
        for caller in callers:
            caller.result()

        replicas["8081"].process.kill()
        replicas["8081"].wait()
        message = legacy("tools/call", {"name": "count", "arguments": {"to": 0}})
        replies += [web.post("/mcp", json=message, headers=session) for _ in range(4)]
    assert {reply.status_code for reply in replies} == {200}
    assert {text_of(reply.json()) for reply in replies} == {"Done."}
