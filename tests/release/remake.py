"""Runs a release, and saves in `made/` all that it issues and stores.

    python -m tests.release.remake COMMIT

It needs the git history and redis-server.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.release import rig, sign_in
from tests.support import (
    call,
    events,
    legacy,
    notification,
    request,
    wait_until,
)
from tests.support.commands import output
from tests.support.fleet import Redis, about_task, accept, start_task, task_when
from tests.support.manual import blocks_of

NOT_IN_THE_MANUAL = r"^arbormcp\.compat\.\w+\.|_auth_flow\(| --help$"


def unpack_release(commit, folder):
    """From here on, child processes import the release."""
    os.environ["PYTHONPATH"] = str(rig.unpack(commit, folder))
    where = "import arbormcp; print(arbormcp.__file__)"
    found = subprocess.check_output([sys.executable, "-c", where], text=True)
    assert found.startswith(str(folder))


@contextmanager
def overheard(redis, file):
    """Gives a function that lists the broadcasts so far."""
    command = ["redis-cli", "-p", str(redis.port), "SUBSCRIBE", rig.CHANNEL]
    env = {**os.environ, "REDISCLI_AUTH": redis.password}
    with file.open("w") as output:
        listener = subprocess.Popen(command, env=env, stdout=output)
    try:
        wait_until(lambda: "subscribe" in file.read_text())
        yield lambda: [
            line for line in file.read_text().splitlines() if line.startswith("{")
        ]
    finally:
        listener.kill()
        listener.wait()


def make_sessions(web):
    sessions = {}
    for revision in rig.REVISIONS:
        headers = web.session(revision, rig.EVERYTHING)
        web.ask(legacy("logging/setLevel", {"level": "error"}), headers)
        web.ask(legacy("resources/subscribe", {"uri": rig.URI}), headers)
        sessions[revision] = {"headers": headers, "chat": rig.chat(web, headers)}
    ended = web.session()
    assert web.delete("/mcp", headers=ended).is_success
    return {"sessions": sessions, "ended": ended}


def make_rounds(web):
    rounds = [rig.order(web)]
    for answer in rig.ANSWERS:
        rounds.append(rig.order(web, rounds[-1], answer))
    return rounds


def make_pages(web):
    first = web.ask(request("prompts/list")).json()["result"]
    cursor = first["nextCursor"]
    second = web.ask(request("prompts/list", {"cursor": cursor})).json()["result"]
    return {"cursor": cursor, "next": second["prompts"][0]["name"]}


def make_tasks(web, other):
    """Answers and cancellations go through `other`, which has to broadcast them."""
    answered = start_task(web, "greet")
    task_when(other, answered, "input_required")
    about_task(other, "update", answered, inputResponses={"name": accept("Zoë")})
    cancelled = start_task(web, "wait", label="cancelled")
    about_task(other, "cancel", cancelled)
    tasks = [
        (answered, "completed"),
        (cancelled, "cancelled"),
        (start_task(web, "end", how="well"), "completed"),
        (start_task(web, "end", how="tool error"), "completed"),
        (start_task(web, "end", how="rpc error"), "failed"),
        (start_task(web, "greet"), "input_required"),
        (start_task(web, "wait", label="working"), "working"),
    ]
    return [task_when(other, id, status) for id, status in tasks]


def make_broadcasts(web, other, session):
    web.ask(call("touch", {"uri": rig.URI}))
    web.ask(call("grow"))
    other.ask(notification("notifications/cancelled", {"requestId": 7}), session)
    with web.streamed(legacy("tools/call", {"name": "greet"}), session) as response:
        messages = events(response)
        id = next(messages)["id"]
        other.ask({"jsonrpc": "2.0", "id": id, "result": accept("Zoë")}, session)
        assert "result" in next(messages)


def dump(redis):
    records = {}
    for key in sorted(redis.command("KEYS", "*").splitlines()):
        if redis.command("TYPE", key) == "hash":
            words = redis.command("HGETALL", key).splitlines()
            records[key] = dict(zip(words[::2], words[1::2], strict=True))
        else:
            records[key] = redis.command("GET", key)
    return records


def make_records(redis, folder):
    with (
        overheard(redis, folder / "broadcasts") as broadcasts,
        rig.serving(redis) as web,
        rig.serving(redis) as other,
    ):
        made = make_sessions(web)
        made["rounds"] = make_rounds(web)
        made["pages"] = make_pages(web)
        made["tasks"] = make_tasks(web, other)
        make_broadcasts(web, other, made["sessions"]["2025-11-25"]["headers"])
        wait_until(lambda: '"topic":"answer"' in broadcasts()[-1])
        return {**made, "broadcasts": broadcasts(), "redis": dump(redis)}


def make_host_entry(name):
    """What `arbormcp config` wrote for a config file, and what that served."""
    command = [sys.executable, "-m", "arbormcp", "config", rig.CONFIG / name]
    command += ["--env", "SHOP_HOME=/srv/shop", "--env", "SHOP_KEEP=30"]
    printed = subprocess.check_output(command, text=True)
    printed = printed.replace(str(rig.CONFIG), "FOLDER")
    entry = json.loads(printed)["mcpServers"]["shop"]
    del entry["command"]
    served = rig.served_from(entry)
    entry["env"].pop("PYTHONPATH", None)  # It names the unpacked release.
    return {"entry": entry, "served": served}


def make_gateway_rounds(redis):
    with rig.serving(redis, "gateway.py") as web:
        return make_rounds(web)


def make_contract(file):
    file.unlink(missing_ok=True)
    output("check", rig.HERE / "server.py", "--save", file)


def make_sign_ins(redis, token_file):
    """One sign-in that has got as far as each step, and one by `BrowserLogin`."""
    token_file.unlink(missing_ok=True)
    now = time.time()
    with sign_in.serving(redis, now) as (provider, browser):
        client_id = browser.register()
        made = {
            "time": now,
            "client_id": client_id,
            "consent_form": browser.authorize(client_id),
            "callback": browser.consent(browser.authorize(client_id)),
            "code": browser.sign_in(client_id),
            "tokens": browser.redeem(client_id, browser.sign_in(client_id)),
        }
        assert sign_in.call_with(token_file, now, may_sign_in=True)
        return made | {
            "cookie": browser.headers["cookie"],
            "provider": {
                "codes": provider.codes,
                "refresh_tokens": sorted(provider.refresh_tokens),
                "access_tokens": provider.access_tokens,
            },
            "redis": dump(redis),
        }


def make_examples(folder):
    """The fenced blocks of each page that has code to run."""
    examples = {}
    for page in [folder / "README.md", *sorted(folder.glob("docs/**/*.md"))]:
        blocks = blocks_of(page)
        if any(language in ("python", "console") for language, _ in blocks):
            fenced = [f"```{language}\n{code}```\n" for language, code in blocks]
            examples[page.relative_to(folder).as_posix()] = "".join(fenced)
    return examples


def save(file, made):
    file.write_text(json.dumps(made, indent=1) + "\n")


def main(commit, folder):
    unpack_release(commit, folder)
    saved = rig.MADE / commit
    saved.mkdir(exist_ok=True)
    redis = Redis(folder)
    redis.start()
    try:
        made = make_records(redis, folder)
        made["configs"] = {name: make_host_entry(name) for name in rig.CONFIG_FILES}
        save(saved / "records.json", made)
        if commit != rig.RELEASES[0]:  # It had no gateway, contracts or sign-in.
            save(saved / "gateway.json", make_gateway_rounds(redis))
            make_contract(saved / "contract.json")
            redis.command("FLUSHALL")
            save(saved / "sign_ins.json", make_sign_ins(redis, saved / "tokens.json"))
    finally:
        redis.stop()
    if commit == rig.RELEASES[-1]:
        # Of two lines for one name, the later is that release's own.
        lines = (folder / "tests" / "public_api.txt").read_text().splitlines()
        shown = [line for line in lines if not re.search(NOT_IN_THE_MANUAL, line)]
        names = {line.partition("(")[0]: line for line in shown}
        for name in filter(re.compile(r"arbormcp\.compat\.").match, list(names)):
            names[name] = name.partition(" < ")[0]
        (rig.MADE / "public_api.txt").write_text("\n".join(names.values()) + "\n")
        manual = (folder / "docs" / "settings.md").read_text()
        variables = sorted(set(re.findall(r"`(MCP_(?!UPSTREAM)[A-Z_]+)`", manual)))
        (rig.MADE / "variables.txt").write_text("\n".join(variables) + "\n")
        save(rig.MADE / "examples.json", make_examples(folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
