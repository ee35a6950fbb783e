"""What each release issued and stored opens on today's server.

`remake.py` made it all by running those releases.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.release import rig
from tests.support import PATIENCE, call, events, legacy, request, text_of, wait_until
from tests.support.commands import arbormcp, output, write
from tests.support.fleet import Redis, about_task, start_task, task_when

PING = legacy("ping")
EMPTY_SERVER = "import arbormcp\nserver = arbormcp.Server('old shop')"


@pytest.fixture(scope="module", params=rig.RELEASES)
def made(request):
    return json.loads((rig.MADE / request.param / "records.json").read_text())


@pytest.fixture
def session(made):
    return made["sessions"]["2025-11-25"]["headers"]


@pytest.fixture(scope="module")
def redis(made, tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("redis"))
    server.start()
    rig.restore(made, server)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def web(redis):
    with rig.serving(redis) as web:
        yield web


def broadcasts(made, topic):
    found = [json.loads(one) for one in made["broadcasts"]]
    return [one for one in found if one["topic"] == topic]


def replay(made, redis, topic, **replaced):
    """`replaced` gives today's random ids, by position: `at0=` for the first."""
    broadcast = broadcasts(made, topic)[0]
    for name, value in replaced.items():
        broadcast["arguments"][int(name.removeprefix("at"))] = value
    assert redis.command("PUBLISH", rig.CHANNEL, json.dumps(broadcast)) != "0"


def test_every_kind_of_record_and_broadcast_was_made(made):
    kinds = {key.split(":")[2] for key in made["redis"]}
    assert kinds == {"calls", "lease", "session", "task"}
    topics = {json.loads(one)["topic"] for one in made["broadcasts"]}
    assert topics == {
        *("answer", "cancel", "changed", "ended", "fact", "updated"),
        *("task_answers", "task_cancel"),
    }


@pytest.mark.parametrize("revision", rig.REVISIONS)
def test_a_session_keeps_its_features_level_and_subscription(made, web, revision):
    session = made["sessions"][revision]
    assert session["chat"]["logs"] == ["big"]
    assert rig.chat(web, session["headers"]) == session["chat"]
    with web.stream("GET", "/mcp", headers=session["headers"]) as response:
        web.ask(call("touch", {"uri": rig.URI}))
        assert next(events(response))["params"] == {"uri": rig.URI}


def test_an_ended_session_stays_ended(made, web):
    assert web.ask(PING, made["ended"]).status_code == 404


@pytest.mark.parametrize("number", range(len(rig.ANSWERS)))
def test_a_call_goes_on_from_each_round_of_questions(made, web, number):
    """No question is put twice, and no earlier answer is lost."""
    result = made["rounds"][number]
    for index in range(number, len(rig.ANSWERS)):
        assert result["inputRequests"] == made["rounds"][index]["inputRequests"]
        result = rig.order(web, result, rig.ANSWERS[index])
    assert result["structuredContent"] == made["rounds"][-1]["structuredContent"]
    assert result["structuredContent"][0] == "Zoë"


def test_a_cursor_leads_to_the_same_page(made, web):
    reply = web.ask(request("prompts/list", {"cursor": made["pages"]["cursor"]}))
    assert reply.json()["result"]["prompts"][0]["name"] == made["pages"]["next"]


def test_a_task_is_reported_as_it_was(made, web):
    for task in made["tasks"]:
        assert about_task(web, "get", task["taskId"]).json()["result"] == task


def test_a_task_fails_once_its_old_worker_has_gone(made, web, redis):
    id = made["tasks"][-1]["taskId"]
    [lease] = [key for key in made["redis"] if ":lease:" in key]
    redis.command("DEL", lease)
    try:
        assert "has died" in task_when(web, id, "failed")["statusMessage"]
    finally:
        rig.restore(made, redis, "lease")
        rig.restore(made, redis, "task")


def test_the_count_of_calls_goes_on(made, web, redis):
    [key] = [key for key in made["redis"] if ":calls:" in key]
    rig.restore(made, redis, "calls")
    web.ask(call("touch", {"uri": rig.URI}))
    before = int(made["redis"][key]["count"])
    assert int(redis.command("HGET", key, "count")) == before + 1


def test_an_old_worker_announces_changes(made, session, web, redis):
    with web.stream("GET", "/mcp", headers=session):
        pass  # This one is told what the session may have missed.
    with web.stream("GET", "/mcp", headers=session) as response:
        messages = events(response)
        replay(made, redis, "updated")
        assert next(messages)["params"] == {"uri": rig.URI}
        replay(made, redis, "changed")
        assert next(messages)["method"] == "notifications/tools/list_changed"


def test_an_old_worker_passes_on_an_answer(made, session, web, redis):
    with web.streamed(legacy("tools/call", {"name": "greet"}), session) as response:
        messages = events(response)
        replay(made, redis, "answer", at1=next(messages)["id"])
        assert text_of(next(messages)) == "Hello, Zoë"


def test_an_old_worker_passes_on_a_cancellation(made, session, web, redis):
    params = {"name": "wait", "arguments": {"label": "call"}}
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(web.ask, legacy("tools/call", params, id=7), session)
        web.child.logged("<call began>")
        replay(made, redis, "cancel")
        web.child.logged("<call ended>")
        waiting.result(PATIENCE)


def test_an_old_worker_answers_and_cancels_tasks(made, web, redis):
    id = start_task(web, "greet")
    task_when(web, id, "input_required")
    replay(made, redis, "task_answers", at0=id)
    assert text_of(task_when(web, id, "completed")) == "Hello, Zoë"
    id = start_task(web, "wait", label="task")
    replay(made, redis, "task_cancel", at0=id)
    assert task_when(web, id, "cancelled")


def test_an_old_worker_tells_of_its_sessions(made, session, tmp_path):
    """The store is empty, so the server knows only what is broadcast."""
    redis = Redis(tmp_path)
    redis.start()
    try:
        with rig.serving(redis, MCP_BACKEND="trio") as web:
            assert rig.chat(web, session)["logs"] == ["small", "big"]
            with web.stream("GET", "/mcp", headers=made["ended"]) as response:
                assert response.status_code == 200
                for broadcast in (
                    *broadcasts(made, "fact"),
                    *broadcasts(made, "ended"),
                ):
                    redis.command("PUBLISH", rig.CHANNEL, json.dumps(broadcast))
                assert all("list_changed" in one["method"] for one in events(response))
            wait_until(lambda: web.ask(PING, made["ended"]).status_code == 404)
            assert rig.chat(web, session)["logs"] == ["big"]
    finally:
        redis.stop()


@pytest.mark.parametrize("name", rig.CONFIG_FILES)
def test_a_hosts_entry_serves_the_same_from_a_config_file(made, name):
    config = made["configs"][name]
    assert rig.served_from(config["entry"]) == config["served"]


@pytest.mark.parametrize("release", rig.RELEASES[1:])
def test_a_call_through_a_gateway_goes_on_from_each_round(release, redis):
    rounds = json.loads((rig.MADE / release / "gateway.json").read_text())
    with rig.serving(redis, "gateway.py") as web:
        for number, result in enumerate(rounds[:-1]):
            for answer in rig.ANSWERS[number:]:
                result = rig.order(web, result, answer)
            assert result["structuredContent"] == rounds[-1]["structuredContent"]


@pytest.mark.parametrize("release", rig.RELEASES[1:])
def test_a_contract_is_compared_with_todays_server(release, tmp_path):
    saved = rig.MADE / release / "contract.json"
    assert "0 breaking" in output("check", rig.HERE / "server.py", "--against", saved)
    emptied = write(tmp_path / "empty.py", EMPTY_SERVER)
    done = arbormcp("check", emptied, "--against", saved)
    assert done.returncode == 1
    assert "breaks: tool 'order'" in done.stdout
