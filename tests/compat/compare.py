"""Runs published servers on their own framework and on arbormcp, and compares them.

    python -m tests.compat.compare [--light | NAME...]

Each gets an environment under .tools/porting, made with uv, in which arbormcp is this
checkout with its compiled module. Credentials are dummies, and every endpoint and proxy
is a loopback mock or a closed loopback port. pagerduty-mcp needs Python 3.12 on PATH.
"""

import argparse
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import tomllib
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.compat.wire import LISTINGS, Ended, connected, sample_of

ROOT = Path(__file__).parents[2]
ENVIRONMENTS = ROOT / ".tools/porting"
REFUSAL = "is not supported by arbormcp.compat"
ARBITRARY = re.compile(r" at 0x[0-9a-f]+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass
class Published:
    version: str
    framework: str
    calls: list[tuple[str, dict]]
    """Calls that stay on this machine. Every tool is also given bad arguments."""
    arguments: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    python: str = sys.executable
    light: bool = False
    refused: bool = False


SERVERS = {
    "awslabs.aws-documentation-mcp-server": Published(
        "1.2.3",
        "mcp==2.4.1",
        [("read_documentation", {"url": "no address"})],
        light=True,
    ),
    "awslabs.memcached-mcp-server": Published(
        "1.1.1",
        "mcp==2.4.1",
        [("cache_get", {"key": "a"}), ("cache_set", {"key": "a", "value": [1]})],
        env={"MEMCACHED_HOST": "127.0.0.1", "MEMCACHED_PORT": "{closed}"},
        light=True,
    ),
    "awslabs.redshift-mcp-server": Published(
        "0.1.2",
        "mcp==2.4.1",
        [
            ("list_clusters", {}),
            (
                "execute_query",
                {
                    "cluster_identifier": "c",
                    "cluster_type": "provisioned",
                    "database_name": "d",
                    "sql": "DELETE FROM t",
                },
            ),
        ],
        env={"ACCESS_MODE": "read-write"},
    ),
    "lean-lsp-mcp": Published(
        "0.32.0",
        "mcp==2.2.0",
        [
            ("lean_file_outline", {"file_path": "/nowhere/A.lean"}),
            ("lean_local_search", {"query": "add"}),
        ],
    ),
    "markitdown-mcp": Published(
        "0.0.1a8",
        "mcp==2.4.1",
        [
            ("convert_to_markdown", {"uri": "data:text/html,<h1>Title</h1>"}),
            ("convert_to_markdown", {"uri": "nothing"}),
        ],
    ),
    "pagerduty-mcp": Published(
        "1.1.0",
        "mcp==1.30.0",
        [("get_user_data", {}), ("get_team", {"team_id": "T1"})],
        arguments=["--enable-write-tools"],
        env={"PAGERDUTY_USER_API_KEY": "dummy", "PAGERDUTY_API_HOST": "{mock}"},
        python="3.12",
    ),
    "mcp-atlassian": Published(
        "0.23.1",
        "fastmcp==3.4.17",
        [],
        env={"JIRA_URL": "{mock}", "JIRA_PERSONAL_TOKEN": "dummy"},
        refused=True,
    ),
    "mcp-clickhouse": Published(
        "0.7.0",
        "fastmcp==4.0.11",
        [("list_databases", {}), ("run_query", {"query": "SELECT 1"})],
        env={
            "CLICKHOUSE_HOST": "127.0.0.1",
            "CLICKHOUSE_PORT": "{closed}",
            "CLICKHOUSE_USER": "dummy",
            "CLICKHOUSE_PASSWORD": "dummy",
            "CLICKHOUSE_SECURE": "false",
        },
    ),
    "mcp-server-motherduck": Published(
        "1.1.0",
        "fastmcp==4.2.11",
        [
            ("execute_query", {"sql": "CREATE TABLE t AS SELECT 1 AS a, 'é' AS b"}),
            ("execute_query", {"sql": "SELECT * FROM t"}),
            ("execute_query", {"sql": "SELEC"}),
            ("list_tables", {}),
            ("list_columns", {"table": "t"}),
        ],
        arguments=["--db-path", ":memory:", "--read-write"],
    ),
    "wikipedia-mcp": Published(
        "2.0.1",
        "fastmcp==4.2.11",
        [("search_wikipedia", {"query": " "})],
        light=True,
    ),
}


class Upstream(BaseHTTPRequestHandler):
    """Stands for every service, and as a proxy forwards nothing."""

    def do_GET(self):
        user = {"id": "U1", "name": "Ada", "email": "a@example.com", "role": "user"}
        status, body = 400, {"message": "A mock."}
        if self.path.endswith("/users/me"):
            status, body = 200, {"user": user | {"teams": [], "summary": "Ada"}}
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_POST = do_CONNECT = do_GET

    def log_message(self, *args):
        pass


@contextmanager
def confined(extra=None):
    """An environment in which a server has nowhere to go but loopback."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Upstream) as upstream,
        socket.socket() as closed,
        tempfile.TemporaryDirectory() as home,
    ):
        closed.bind(("127.0.0.1", 0))  # ours, and never listening
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        places = {
            "mock": f"http://127.0.0.1:{upstream.server_port}",
            "closed": closed.getsockname()[1],
        }
        env = {
            "PATH": "/usr/bin:/bin",
            "HOME": home,
            "PYTHONHASHSEED": "0",
            "NO_PROXY": "127.0.0.1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": places["mock"],
            "AWS_EC2_METADATA_DISABLED": "true",
            "FASTMCP_CHECK_FOR_UPDATES": "off",
        }
        for scheme in ("http", "https", "all"):
            env[f"{scheme}_proxy"] = env[f"{scheme.upper()}_PROXY"] = places["mock"]
        env |= {name: value.format(**places) for name, value in (extra or {}).items()}
        try:
            yield env
        finally:
            upstream.shutdown()


def environment(name, *requirements, python=sys.executable):
    """The folder of an environment's programs, which has what arbormcp needs too."""
    folder = ENVIRONMENTS / name
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*requirements, *project["dependencies"]]
    wanted += project["optional-dependencies"]["compat"]
    record = folder / "requirements.txt"
    if not record.exists() or record.read_text() != "\n".join(wanted):
        uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
        if not folder.exists():
            subprocess.run([uv, "venv", "-q", "-p", python, folder], check=True)
        subprocess.run([uv, "pip", "install", "-q", "-p", folder, *wanted], check=True)
        record.write_text("\n".join(wanted))
    return folder / "bin"


def on_arbormcp(programs, target, arguments, env):
    """The command and the environment that serve `target` unedited."""
    command = [programs / "python", "-P", "-m", "arbormcp", "run", "--compat", target]
    return [*command, "--", *arguments], env | {"PYTHONPATH": str(ROOT / "python")}


def observe(command, env, calls=None, patience=60):
    """All that a server lists and answers. Without `calls`, it tries every tool."""
    with connected(command, env, env["HOME"], patience) as server:
        seen = {"instructions": server.greeting.get("instructions")}
        listed = {method: server.listing(method) for method in LISTINGS}
        for method, entries in listed.items():
            for entry in entries:
                key = entry.get("uri") or entry.get("uriTemplate") or entry["name"]
                seen[f"{method} {key}"] = entry

        schemas = {tool["name"]: tool["inputSchema"] for tool in listed["tools/list"]}
        requests = [
            ("tools/call", {"name": name, "arguments": {}})
            for name, schema in schemas.items()
            if schema.get("required")
        ]
        if calls is None:
            calls = [(name, sample_of(one, one)) for name, one in schemas.items()]
            requests += reads(listed)
        for name, arguments in calls:
            assert name in schemas, f"{name} is not among {list(schemas)}"
            requests.append(("tools/call", {"name": name, "arguments": arguments}))
        for prompt in listed["prompts/list"]:
            arguments = {one["name"]: "2" for one in prompt.get("arguments") or ()}
            params = {"name": prompt["name"], "arguments": arguments}
            requests.append(("prompts/get", params))
        for method, params in requests:
            key = f"{method} {json.dumps(params)}"
            seen[key] = server.request(method, **params)
            seen[f"questions of {key}"] = [question_of(one) for one in server.asked]
            seen[f"logs of {key}"] = logs_in(server.notices)
            server.asked.clear()
            server.notices.clear()
    return {key: plain(value) for key, value in seen.items() if value}


def reads(listed):
    uris = [resource["uri"] for resource in listed["resources/list"]]
    for template in listed["resources/templates/list"]:
        without_query = re.sub(r"\{[?&].*?\}", "", template["uriTemplate"])
        with_segments = re.sub(r"\{/.*?\}", "/2", without_query)
        uris.append(re.sub(r"\{.*?\}", "2", with_segments))
    return [("resources/read", {"uri": uri}) for uri in uris]


def logs_in(notices):
    """Without debug messages, which arbormcp sends only to a client that asks."""
    logs = [one["params"] for one in notices if one["method"].endswith("/message")]
    return [log for log in logs if log["level"] != "debug"]


def question_of(params):
    params = params or {}
    fields = params.get("requestedSchema", {}).get("properties", {})
    return (
        params.get("message"),
        params.get("messages"),
        params.get("url"),
        list(fields),
    )


def plain(value):
    """Without what means nothing: empty members, addresses and random ids."""
    empty = ("isError", False), ("description", ""), ("arguments", [])
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if (key, item) not in empty}
    return json.loads(ARBITRARY.sub("", json.dumps(value)))


def differences(theirs, ours):
    return [
        f"{key}\n    theirs: {json.dumps(theirs.get(key), sort_keys=True)}"
        f"\n    ours:   {json.dumps(ours.get(key), sort_keys=True)}"
        for key in {**theirs, **ours}
        if theirs.get(key) != ours.get(key)
    ]


def refusal_in(ended):
    """The line with which arbormcp refused to start, if it did."""
    lines = [line for line in str(ended).splitlines() if REFUSAL in line]
    return lines[-1] if lines else None


def compare(name):
    """Whether the server is as expected, and a sentence on it."""
    server = SERVERS[name]
    pins = f"{name}=={server.version}", server.framework
    programs = environment(name, *pins, python=server.python)
    with confined(server.env) as env:
        theirs = observe([programs / name, *server.arguments], env, server.calls)
        try:
            command, env = on_arbormcp(programs, name, server.arguments, env)
            ours = observe(command, env, server.calls)
        except Ended as ended:
            refusal = refusal_in(ended)
            return bool(server.refused and refusal), f"stops: {refusal or ended}"
    if found := differences(theirs, ours):
        return False, "differs:\n  " + "\n  ".join(found)
    listed = sum("/list " in key for key in theirs)
    answers = sum(key.startswith(("tools/call", "prompts/get")) for key in theirs)
    return not server.refused, f"agrees on {listed} entries and {answers} answers"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(SERVERS))
    parser.add_argument("--light", action="store_true", help="only three small ones")
    options = parser.parse_args()
    failed = False
    for name in options.names:
        if SERVERS[name].light or not options.light:
            as_expected, verdict = compare(name)
            failed |= not as_expected
            print(name, verdict, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
