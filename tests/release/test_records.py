"""What the first release issued and stored opens on today's server.

`remake.py` made it all by running that release.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.release import rig
from tests.support import PATIENCE, call, events, legacy, request, text_of, wait_until
from tests.support.fleet import Redis, about_task, start_task, task_when

MADE = json.loads((rig.MADE / "records.json").read_text())
SESSION = MADE["sessions"]["2025-11-25"]["headers"]
PING = legacy("ping")


def restore(redis, kind=""):
    for key, value in MADE["redis"].items():
        if not key.split(":", 2)[2].startswith(kind):
            continue
        if isinstance(value, dict):
            redis.command("HSET", key, *sum(value.items(), ()))
        else:
            redis.command("SET", key, value)
        assert redis.command("EXPIRE", key, "3600") == "1"


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("redis"))
    server.start()
    restore(server)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def web(redis):
    with rig.serving(redis) as web:
        yield web


def broadcasts(topic):
    found = [json.loads(one) for one in MADE["broadcasts"]]
    return [one for one in found if one["topic"] == topic]


def replay(redis, topic, **replaced):
    """`replaced` gives today's random ids, by position: `at0=` for the first."""
    broadcast = broadcasts(topic)[0]
    for name, value in replaced.items():
        broadcast["arguments"][int(name.removeprefix("at"))] = value
    assert redis.command("PUBLISH", rig.CHANNEL, json.dumps(broadcast)) != "0"


def test_every_kind_of_record_and_broadcast_was_made():
    kinds = {key.split(":")[2] for key in MADE["redis"]}
    assert kinds == {"calls", "lease", "session", "task"}
    topics = {json.loads(one)["topic"] for one in MADE["broadcasts"]}
    assert topics == {
        *("answer", "cancel", "changed", "ended", "fact", "updated"),
        *("task_answers", "task_cancel"),
    }


@pytest.mark.parametrize("revision", MADE["sessions"])
def test_a_session_keeps_its_features_level_and_subscription(web, revision):
    session = MADE["sessions"][revision]
    assert session["chat"]["logs"] == ["big"]
    assert rig.chat(web, session["headers"]) == session["chat"]
    with web.stream("GET", "/mcp", headers=session["headers"]) as response:
        web.ask(call("touch", {"uri": rig.URI}))
        assert next(events(response))["params"] == {"uri": rig.URI}


def test_an_ended_session_stays_ended(web):
    assert web.ask(PING, MADE["ended"]).status_code == 404


@pytest.mark.parametrize("number", range(len(rig.ANSWERS)))
def test_a_call_goes_on_from_each_round_of_questions(web, number):
    """No question is put twice, and no earlier answer is lost."""
    result = MADE["rounds"][number]
    for index in range(number, len(rig.ANSWERS)):
        assert result["inputRequests"] == MADE["rounds"][index]["inputRequests"]
        result = rig.order(web, result, rig.ANSWERS[index])
    assert result["structuredContent"] == MADE["rounds"][-1]["structuredContent"]
    assert result["structuredContent"][0] == "Zoë"


def test_a_cursor_leads_to_the_same_page(web):
    reply = web.ask(request("prompts/list", {"cursor": MADE["pages"]["cursor"]}))
    assert reply.json()["result"]["prompts"][0]["name"] == MADE["pages"]["next"]


@pytest.mark.parametrize("task", MADE["tasks"], ids=lambda task: task["status"])
def test_a_task_is_reported_as_it_was(web, task):
    assert about_task(web, "get", task["taskId"]).json()["result"] == task


def test_a_task_fails_once_its_old_worker_has_gone(web, redis):
    id = MADE["tasks"][-1]["taskId"]
    [lease] = [key for key in MADE["redis"] if ":lease:" in key]
    redis.command("DEL", lease)
    try:
        assert "has died" in task_when(web, id, "failed")["statusMessage"]
    finally:
        restore(redis, "lease")
        restore(redis, "task")


def test_the_count_of_calls_goes_on(web, redis):
    [key] = [key for key in MADE["redis"] if ":calls:" in key]
    restore(redis, "calls")
    web.ask(call("touch", {"uri": rig.URI}))
    before = int(MADE["redis"][key]["count"])
    assert int(redis.command("HGET", key, "count")) == before + 1


def test_an_old_worker_announces_changes(web, redis):
    with web.stream("GET", "/mcp", headers=SESSION) as response:
        messages = events(response)
        replay(redis, "updated")
        assert next(messages)["params"] == {"uri": rig.URI}
        replay(redis, "changed")
        assert next(messages)["method"] == "notifications/tools/list_changed"


def test_an_old_worker_passes_on_an_answer(web, redis):
    with web.streamed(legacy("tools/call", {"name": "greet"}), SESSION) as response:
        messages = events(response)
        replay(redis, "answer", at1=next(messages)["id"])
        assert text_of(next(messages)) == "Hello, Zoë"


def test_an_old_worker_passes_on_a_cancellation(web, redis):
    params = {"name": "wait", "arguments": {"label": "call"}}
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(web.ask, legacy("tools/call", params, id=7), SESSION)
        web.child.logged("<call began>")
        replay(redis, "cancel")
        web.child.logged("<call ended>")
        waiting.result(PATIENCE)


def test_an_old_worker_answers_and_cancels_tasks(web, redis):
    id = start_task(web, "greet")
    task_when(web, id, "input_required")
    replay(redis, "task_answers", at0=id)
    assert text_of(task_when(web, id, "completed")) == "Hello, Zoë"
    id = start_task(web, "wait", label="task")
    replay(redis, "task_cancel", at0=id)
    assert task_when(web, id, "cancelled")


def test_an_old_worker_tells_of_its_sessions(tmp_path):
    """The store is empty, so the server knows only what is broadcast."""
    redis = Redis(tmp_path)
    redis.start()
    try:
        with rig.serving(redis, MCP_BACKEND="trio") as web:
            assert rig.chat(web, SESSION)["logs"] == ["small", "big"]
            with web.stream("GET", "/mcp", headers=MADE["ended"]) as response:
                assert response.status_code == 200
                for broadcast in (*broadcasts("fact"), *broadcasts("ended")):
                    redis.command("PUBLISH", rig.CHANNEL, json.dumps(broadcast))
                assert list(events(response)) == []
            wait_until(lambda: web.ask(PING, MADE["ended"]).status_code == 404)
            assert rig.chat(web, SESSION)["logs"] == ["big"]
    finally:
        redis.stop()


@pytest.mark.parametrize("name", MADE["configs"])
def test_a_hosts_entry_serves_the_same_from_a_config_file(name):
    made = MADE["configs"][name]
    assert rig.served_from(made["entry"]) == made["served"]
