"""What the script that makes the records shares with the tests that open them."""

import json
import shutil
import subprocess
from pathlib import Path

from arbormcp import _native
from tests.support import ROOT, Child, call, events, legacy, request, serving_http
from tests.support.fleet import STATE_KEY

RELEASES = "1b1076d", "efa2593"
HERE = Path(__file__).parent
MADE = HERE / "made"
CONFIG = HERE / "config"
CONFIG_FILES = "shop.toml", "shop.json"
REVISIONS = "2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"
CHANNEL = "arbormcp:old%20shop:events:0"
CENTURY = 100 * 365 * 24 * 3600  # the life of every token and record
URI = "stock://Café%20au%20lait"
EVERYTHING = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}},
    "roots": {},
}
ANSWERS = [
    {"action": "accept", "content": {}},
    {"action": "accept", "content": {"value": "Zoë"}},
    {"action": "accept", "content": {"street": "Mill Lane", "parcels": 2}},
    {"action": "accept"},
    {"roots": [{"uri": "file:///orders"}]},
    {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Hi"}},
]


def unpack(commit, folder):
    """Gives the path from which that commit's package can be imported.

    Today's Rust extension is lent to it: that only frames messages and redacts logs.
    """
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    shutil.copy(_native.__file__, folder / "python" / "arbormcp")
    return folder / "python"


def serving(redis, script="server.py", **env):
    settings = {
        "MCP_STORE_URL": redis.url,
        "MCP_STATE_KEY": STATE_KEY,
        "MCP_SESSION_TTL": CENTURY,
        "MCP_TASK_TTL": CENTURY,
        "MCP_ANSWER_TIMEOUT": CENTURY,
        "MCP_CALLS_PER_MINUTE": 10_000,
    }
    return serving_http(HERE / script, env={**settings, **env})


def order(web, interim=None, answer=None):
    """One round of the tool that asks every kind of question."""
    message = call("order", {"price": 5.0, "item": "tea"}, capabilities=EVERYTHING)
    if interim is not None:
        [key] = interim["inputRequests"]
        message["params"]["requestState"] = interim["requestState"]
        message["params"]["inputResponses"] = {key: answer}
    reply = web.ask(message).json()
    assert "result" in reply, reply
    return reply["result"]


def chat(web, session):
    """The logs that a session gets, and the features that it is known to have."""
    with web.streamed(legacy("tools/call", {"name": "chat"}), session) as response:
        assert response.status_code == 200
        *logs, reply = events(response)
    return {
        "logs": [log["params"]["data"] for log in logs],
        "features": json.loads(reply["result"]["content"][0]["text"]),
    }


def served_from(entry, **env):
    """What the server of a host's entry serves. The entry names a config file."""
    arguments = [word.replace("FOLDER", str(CONFIG)) for word in entry["args"]]
    messages = [
        request("server/discover"),
        request("tools/list"),
        call("settings"),
        request("lists.list"),
        request("lists.get", {"id": "regions"}),
        request("resources/read", {"uri": "list://regions"}),
    ]
    with Child(*arguments, env={**entry["env"], **env}) as child:
        return {one["method"]: child.ask(one)["result"] for one in messages}


def restore(made, redis, kind=""):
    """Puts the saved records whose keys begin with `kind` back into Redis."""
    for key, value in made["redis"].items():
        if not key.split(":", 2)[2].startswith(kind):
            continue
        if isinstance(value, dict):
            redis.command("HSET", key, *sum(value.items(), ()))
        else:
            redis.command("SET", key, value)
        assert redis.command("EXPIRE", key, "3600") == "1"
