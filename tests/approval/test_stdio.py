"""The approval page on stdio: a secret loopback address, in the user's browser."""

import json
import os
import socket
import sys

import httpx
import pytest

from arbormcp.testing import Client
from tests.approval.rig import (
    BOOKING,
    DESK,
    Host,
    is_handed_over,
    text_in,
    until_finished,
    visible,
)
from tests.support import Child, call, notification, request, serving_http, wait_until
from tests.support.official_client import connect

REVISIONS = [None, "2025-11-25", "2024-11-05"]
REFUSED = "this client cannot be asked"


def wait_for_closing(url):
    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0

    wait_until(is_closed, "the page's port to be closed")


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_call_runs_once_after_a_yes(desktop, browser, backend, revision):
    with Host(desktop, revision=revision, MCP_BACKEND=backend) as host:
        host.begin("refund", order="A-17")
        url = desktop.next_page()
        shown = visible(browser.get(url))
        for part in "Refund this order?", "Desk", "refund", 'order"A-17"', "amount5":
            assert part in shown
        assert desktop.done() == []
        assert "Approved" in browser.press("approve", url).text
        assert text_in(host.result()) == "Refunded A-17."
        wait_for_closing(url)

        host.begin("refund", order="A-17")
        again = desktop.next_page()
        assert httpx.URL(again).path != httpx.URL(url).path
        assert "Denied" in browser.press("deny", again).text
        denied = host.result()
        assert denied["isError"] and text_in(denied) == "The user declined."
    assert desktop.done() == [["refund", "A-17", 5]]


def test_the_address_reaches_neither_the_client_nor_the_log(desktop, browser):
    settings = {"MCP_TASK_WAIT": 0.1, "MCP_LOG_LEVEL": "debug", "MCP_DEBUG": "true"}
    settings |= {"MCP_TRACE": "stderr", "MCP_AUDIT_LOG": "stderr"}
    with Host(desktop, **settings) as host:
        heard = [host.call("refund", order="A-17")]
        url = desktop.next_page()
        browser.get(url)
        heard.append(host.call("refund", order="A-17"))
        browser.press("approve", url)
        heard += [host.collect("refund", order="A-17"), *host.rest()]
    address = httpx.URL(url)
    assert address.host == "127.0.0.1" and len(address.path) > 32
    for secret in address.path[1:], f":{address.port}":
        assert secret not in json.dumps(heard) + host.stderr


@pytest.mark.parametrize("revision", REVISIONS[:2])
def test_a_slow_answer_is_collected_by_calling_again(
    desktop, browser, backend, revision
):
    with Host(desktop, DESK, revision, MCP_BACKEND=backend, MCP_TASK_WAIT=0.1) as host:
        for _ in range(3):
            waiting = host.call("refund", order="A-17")
            assert waiting["isError"] and is_handed_over(waiting)
            assert "again with the same arguments" in text_in(waiting)
        url = desktop.next_page()
        browser.press("approve", url)
        wait_until(desktop.done)

        # The yes was for other arguments.
        assert is_handed_over(host.call("refund", order="A-17", amount=500))
        assert "amount500" in visible(browser.get(desktop.next_page()))
        assert text_in(host.collect("refund", order="A-17")) == "Refunded A-17."
        # And it has been used.
        assert is_handed_over(host.call("refund", order="A-17"))
        desktop.next_page()
    assert len(desktop.opened()) == 3
    assert desktop.done() == [["refund", "A-17", 5]]


def test_a_retry_gets_the_result_without_running_the_handler(desktop, browser):
    with Host(desktop, MCP_TASK_WAIT=0.1) as host:
        assert is_handed_over(host.call("erase", name="all"))
        browser.press("approve", desktop.next_page())
        wait_until(desktop.done)
        assert text_in(host.collect("erase", name="all")) == "Erased."
        assert text_in(host.call("erase", name="all")) == "There is no such thing."
        for arguments in "nonsense", [1]:
            assert "Erased" not in str(host.ask(call("erase", arguments)))


def test_the_audit_log_has_the_outcome_and_the_yes(desktop, browser, tmp_path):
    log = tmp_path / "audit.jsonl"
    with Host(desktop, MCP_AUDIT_LOG=log) as host:
        for button in "approve", "deny":
            host.begin("refund", order="A-17")
            browser.press(button, desktop.next_page())
            host.result()
        host.rest()
    records = [json.loads(line) for line in log.read_text().splitlines()]
    ended = [one for one in records if one.get("task") == "ended"]
    assert [(one["outcome"], one["confirmed"]) for one in ended] == [
        ("ok", True),
        ("declined", False),
    ]
    assert len({one["id"] for one in records if one.get("name") == "refund"}) == 2


def test_pages_give_their_room_back(desktop, browser, backend):
    with Host(desktop, MCP_BACKEND=backend, MCP_MAX_IN_FLIGHT=3) as host:
        for button in ["approve", "deny", None] * 3:
            id = host.begin("refund", order="A-17")
            url = desktop.next_page()
            if button is None:
                host.send(notification("notifications/cancelled", {"requestId": id}))
            else:
                browser.press(button, url)
                host.result()
            wait_for_closing(url)
    assert len(desktop.done()) == 3


def test_a_searched_tool_is_shown_and_joined_as_itself(desktop, browser):
    inner = {"name": "refund", "arguments": {"order": "A-17"}}
    with Host(desktop, DESK_SEARCH=1, MCP_TASK_WAIT=0.1) as host:
        assert is_handed_over(host.call("call_tool", **inner))
        url = desktop.next_page()
        assert "refund of Desk\namount5order" in visible(browser.get(url))
        browser.press("approve", url)
        assert text_in(host.collect("call_tool", **inner)) == "Refunded A-17."


def test_a_once_tool_is_asked_for_once(desktop, browser, tmp_path):
    with Host(desktop, XDG_STATE_HOME=tmp_path, MCP_TASK_WAIT=0.1) as host:
        for button, said in ("deny", "The user declined."), ("approve", "Charged."):
            assert is_handed_over(host.call("charge"))
            browser.press(button, url := desktop.next_page())
            wait_for_closing(url)  # The answer comes while no request waits.
            assert text_in(host.collect("charge")) == said
        assert text_in(host.call("charge")) == "Charged."
    assert desktop.done() == [["charge"]]


def test_an_old_outcome_does_not_pass_for_a_new_one(desktop, browser):
    with Host(desktop, MCP_TASK_WAIT=0.1) as host:
        for order, button in ("yes", "approve"), ("no", "deny"):
            assert is_handed_over(host.call("refund", order=order))
            browser.press(button, url := desktop.next_page())
            wait_for_closing(url)
        host.call("let_an_hour_pass")
        result, remark = host.call("refund", order="yes")["content"]
        assert result["text"] == "Refunded yes."
        assert "did not run again" in remark["text"]
        assert is_handed_over(host.call("refund", order="no"))
        desktop.next_page()


DURABLE = """
from arbormcp import Server

server = Server("archive")

@server.tool(confirm=True, durable=True)
async def archive() -> str:
    return "Archived."

server.run()
"""


def test_a_durable_task_asks_again_after_a_restart(desktop, browser, tmp_path):
    (script := tmp_path / "durable.py").write_text(DURABLE)
    settings = {"MCP_STORE_URL": f"sqlite:///{tmp_path}/store.db"}
    settings |= {"MCP_TASK_WAIT": 0.1, "MCP_GRACE_PERIOD": 0.2}
    with Host(desktop, script, **settings) as host:
        assert is_handed_over(host.call("archive"))
        desktop.next_page()
        host.rest()
    with Host(desktop, script, **settings) as host:
        assert is_handed_over(host.call("archive"))
        browser.press("approve", desktop.next_page())
        assert text_in(host.collect("archive")) == "Archived."


@pytest.mark.anyio
async def test_the_official_client_needs_no_capability(desktop, browser, monkeypatch):
    for name, value in (desktop.env | {"MCP_TASK_WAIT": "0.1"}).items():
        monkeypatch.setenv(name, value)
    async with connect(DESK, "stdio", "asyncio") as client:
        result = await client.call_tool("book", {"hotel": "Ritz"})
        assert result.is_error
        browser.press("approve", desktop.next_page(), BOOKING)
        while "arbormcp/task" in (result.meta or {}):
            result = await client.call_tool("book", {"hotel": "Ritz"})
    assert result.structured_content["name"] == "Ada"


def test_a_task_asks_on_the_page_too(desktop, browser):
    with Host(desktop, MCP_TASK_WAIT=0.1) as host:
        assert is_handed_over(host.call("rebuild"))
        url = desktop.next_page()
        wait_until(lambda: "in their browser" in text_in(host.call("rebuild")))
        browser.press("approve", url)
        assert text_in(host.collect("rebuild")) == "Rebuilt."
    assert desktop.done() == [["rebuild"]]


def test_only_a_form_from_the_page_itself_counts(desktop, browser):
    with Host(desktop) as host:
        host.begin("refund", order="A-17")
        url = desktop.next_page()
        page = browser.get(url, params={"arbormcp.decision": "approve"})
        assert page.headers["x-frame-options"] == "DENY"
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        for origin in "http://127.0.0.1:1", "null":
            assert browser.press("approve", url, origin=origin).status_code == 403
        assert browser.press("approve", url, host="other.test").status_code == 403
        for wrong in url[:-1], url.rpartition("/")[0], url + "é":
            assert browser.press("approve", wrong).status_code == 404
        assert browser.press("maybe", url).status_code == 400
        assert desktop.done() == []
        browser.press("deny", url)
        assert host.result()["isError"]


def test_a_client_cannot_answer_for_the_user(desktop, browser):
    with Host(desktop) as host:
        message = call("erase", {"name": "all"})
        message["params"]["inputResponses"] = {"sure": {"action": "accept"}}
        host.send(message)
        browser.press("deny", desktop.next_page())
        assert host.result()["isError"]
    assert desktop.done() == []


def test_a_page_expires(desktop, backend):
    with Host(desktop, MCP_BACKEND=backend, MCP_ANSWER_TIMEOUT=0.2) as host:
        result = host.call("refund", order="A-17")
        assert result["isError"] and "MCP_ANSWER_TIMEOUT" in text_in(result)
        wait_for_closing(desktop.next_page())
    assert desktop.done() == []


def test_the_time_to_answer_is_not_the_calls_own(desktop):
    with Host(desktop, MCP_CALL_TIMEOUT=1, MCP_ANSWER_TIMEOUT=1.5) as host:
        assert "MCP_ANSWER_TIMEOUT" in text_in(host.call("erase", name="all"))


@pytest.mark.parametrize("revision", REVISIONS[:2])
def test_a_cancelled_call_closes_its_page(desktop, backend, revision):
    with Host(desktop, revision=revision, MCP_BACKEND=backend) as host:
        id = host.begin("refund", order="A-17")
        url = desktop.next_page()
        host.send(notification("notifications/cancelled", {"requestId": id}))
        wait_for_closing(url)
        assert host.rest() == []
    assert desktop.done() == []


def test_an_open_page_does_not_hold_up_the_exit(desktop, backend):
    with Host(desktop, MCP_BACKEND=backend, MCP_GRACE_PERIOD=600) as host:
        host.begin("refund", order="A-17")
        desktop.next_page()
        (reply,) = host.rest()
        assert "shut down" in text_in(reply["result"])
        assert host.process.returncode == 0


def test_a_model_in_a_loop_opens_only_so_many_pages(desktop, browser):
    with Host(desktop) as host:
        for number in range(21):
            host.begin("refund", order=str(number))
        assert "20 other questions" in text_in(host.result())
        browser.press("deny", desktop.next_page())
        assert text_in(host.result()) == "The user declined."
        host.begin("refund", order="one more")
        wait_until(lambda: len(desktop.opened()) == 21)


def test_the_client_is_asked_what_it_can_be(desktop, browser):
    forms = {"elicitation": {"form": {}}}
    with Host(desktop) as host:
        asked = host.ask(call("refund", {"order": "A-17"}, capabilities=forms))
        assert asked["result"]["resultType"] == "input_required"
        assert desktop.opened() == []

        message = call("together", capabilities=forms)
        host.send(message)
        browser.press("approve", desktop.next_page())
        asked = host.result()
        assert list(asked["inputRequests"]) == ["name"]
        message["params"] |= {
            "requestState": asked["requestState"],
            "inputResponses": {"name": {"action": "accept", "content": {"value": "A"}}},
        }
        assert host.ask(message)["result"]["structuredContent"] == {"name": "A"}
    assert len(desktop.opened()) == 1


def test_the_client_is_still_asked_after_a_hand_over(desktop, browser):
    message = call("pay", capabilities={"elicitation": {"form": {}}})
    with Host(desktop, MCP_TASK_WAIT=0.1) as host:
        assert is_handed_over(host.ask(message)["result"])
        browser.press("approve", desktop.next_page())
        asked = until_finished(lambda: host.ask(message)["result"])
        (key,) = asked["inputRequests"]
        message["params"] |= {
            "requestState": asked["requestState"],
            "inputResponses": {key: {"action": "accept", "content": {"value": "Ada"}}},
        }
        assert text_in(host.ask(message)["result"]) == "Paid by Ada"


def test_a_prompt_can_ask(desktop, browser):
    with Host(desktop) as host:
        host.send(request("prompts/get", {"name": "letter", "arguments": {"to": "Bo"}}))
        url = desktop.next_page()
        assert 'prompt letter of Desk\nto"Bo"' in visible(browser.get(url))
        browser.press("approve", url, {"value": "rent"})
        (message,) = host.result()["messages"]
        assert message["content"]["text"] == "Write to Bo about rent."


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
@pytest.mark.parametrize("spoken", REVISIONS[:2])
def test_a_gateway_shows_its_servers_questions(desktop, browser, revision, spoken):
    settings = {"DESK_BEHIND_GATEWAY": revision, "MCP_TASK_WAIT": 0.2}
    with Host(desktop, DESK, spoken, **settings) as host:
        assert is_handed_over(host.call("refund", order="A-17"))
        url = desktop.next_page()
        assert "refund of Front" in visible(browser.get(url))
        browser.press("approve", url)
        assert text_in(host.collect("refund", order="A-17")) == "Refunded A-17."

        assert is_handed_over(host.call("book", hotel="Ritz"))
        url = desktop.next_page()
        assert browser.press("approve", url, BOOKING | {"guests": "9"}).is_error
        browser.press("approve", url, BOOKING | {"extras": ["cot"]})
        booking = host.collect("book", hotel="Ritz")["structuredContent"]
        assert (booking["guests"], booking["extras"]) == (2, ["cot"])
    assert desktop.done() == [["refund", "A-17", 5]]


def test_a_page_says_when_the_asking_call_is_a_guess(desktop, browser):
    with Host(desktop, DESK_BEHIND_GATEWAY="2025-11-25") as host:
        host.begin("erase", name="one")
        url = desktop.next_page()
        assert "may be about" not in browser.get(url).text
        browser.press("deny", url)
        host.result()

        host.begin("idle")
        wait_until(desktop.done)
        host.begin("erase", name="two")
        assert "may be about another" in browser.get(desktop.next_page()).text


COMPAT = """
from pydantic import BaseModel
from arbormcp.compat import Context, FastMCP

mcp, runs = FastMCP("ported", dialect="fastmcp 4"), []

class Address(BaseModel):
    town: str

@mcp.tool
async def move(ctx: Context) -> str:
    runs.append(1)
    answer = await ctx.elicit("Where to?", Address)
    return f"{answer.data.town} after {len(runs)}"

mcp.run()
"""


@pytest.mark.parametrize(("revision", "runs"), [(None, 2), ("2025-11-25", 1)])
def test_a_ported_server_asks_on_the_page(desktop, browser, tmp_path, revision, runs):
    (tmp_path / "ported.py").write_text(COMPAT)
    with Host(desktop, tmp_path / "ported.py", revision, MCP_TASK_WAIT=0.1) as host:
        assert is_handed_over(host.call("move"))
        browser.press("approve", desktop.next_page(), {"town": "Bath"})
        assert text_in(host.collect("move")) == f"Bath after {runs}"


def test_no_http_code_is_loaded_until_a_page_is_needed(desktop, browser):
    pages = {"http.server", "socketserver", "html", "arbormcp._approval.page"}
    never = {"hypercorn", "uvicorn", "httpx", "arbormcp._transport.asgi", "webbrowser"}
    with Host(desktop) as host:
        facts = host.call("facts")["structuredContent"]
        assert facts["can_ask"]
        assert not (pages | never) & set(facts["modules"])
        host.begin("refund", order="A-17")
        browser.press("deny", desktop.next_page())
        host.result()
        loaded = set(host.call("facts")["structuredContent"]["modules"])
    assert pages <= loaded and not never & loaded


# Which browser, if any


@pytest.mark.parametrize(
    "entry",
    ["'{0}' %s", "'{0}' %s &", "'{0}'", "no-such-browser:{0}", "/bin/cat /none:{0}"],
)
def test_browser_is_read_as_other_programs_read_it(desktop, browser, entry):
    with Host(desktop, BROWSER=entry.format(desktop.program)) as host:
        host.begin("refund", order="A-17")
        browser.press("approve", desktop.next_page())
        assert text_in(host.result()) == "Refunded A-17."


@pytest.fixture
def programs(desktop, tmp_path):
    """Settings under which the only programs are browsers of ours, by usual names."""
    (tmp_path / "bin").mkdir()
    for name in "xdg-open", "lynx", "w3m", "www-browser":
        (tmp_path / "bin" / name).symlink_to(desktop.program)
    unset = dict.fromkeys(["BROWSER", "DISPLAY", "WAYLAND_DISPLAY"], "")
    unset |= {"SSH_CONNECTION": "", "XDG_RUNTIME_DIR": tmp_path}
    return unset | {"PATH": tmp_path / "bin", "TERM": "xterm"}


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="would open a window")


@linux_only
@pytest.mark.parametrize("variable", ["DISPLAY", "WAYLAND_DISPLAY"])
def test_with_a_display_the_desktops_browser_opens(desktop, programs, variable):
    with Host(desktop, **programs | {variable: "test"}) as host:
        host.begin("refund", order="A-17")
        assert desktop.next_page().startswith("http://127.0.0.1:")


@linux_only
@pytest.mark.parametrize(
    ("listing", "settings", "opens"),
    [
        ("DISPLAY=:7", {}, True),
        ("DISPLAY=:7", {"SSH_CONNECTION": "a"}, False),
        ("LANG=C", {}, False),
    ],
)
def test_a_desktop_that_the_host_withholds_is_found(
    desktop, programs, tmp_path, listing, settings, opens
):
    (tmp_path / "bus").touch()
    (tmp_path / "bin/xdg-open").unlink()
    for name, script in {
        "systemctl": f"echo HOME=/none; echo {listing}",
        "xdg-open": f"[ $DISPLAY = :7 ] && exec '{desktop.program}' $1",
    }.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    with Host(desktop, **programs | settings) as host:
        host.begin("refund", order="A-17")
        if opens:
            assert desktop.next_page().startswith("http://127.0.0.1:")
        else:
            assert "Set BROWSER" in text_in(host.result())


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, marks=linux_only),
        {"BROWSER": "lynx", "DISPLAY": "test"},
        {"BROWSER": "w3m %s"},
        {"BROWSER": "/bin/true"},
        {"BROWSER": "no-such-browser"},
        {"BROWSER": "xdg-open 'unclosed %s"},
        {"BROWSER": "xdg-open", "MCP_APPROVAL_PAGE": " False "},
    ],
    ids=str,
)
def test_where_nobody_can_be_reached_the_call_is_refused(desktop, programs, settings):
    with Host(desktop, **programs | settings) as host:
        assert REFUSED in text_in(host.call("refund", order="A-17"))
        assert not host.call("facts")["structuredContent"]["can_ask"]
        assert host.ask(call("erase", {"name": "all"}))["error"]["code"] == -32021
    assert desktop.opened() == desktop.done() == []


def test_a_browser_that_fails_is_not_waited_for(desktop):
    with Host(desktop, BROWSER="/bin/cat /none") as host:
        result = host.call("refund", order="A-17")
    assert result["isError"] and "no browser would open" in text_in(result)


@pytest.mark.parametrize(
    ("variable", "value"), [("MCP_APPROVAL_PAGE", "of"), ("MCP_APROVAL_PAGE", "false")]
)
def test_a_mistyped_setting_stops_the_start(desktop, variable, value):
    with Host(desktop, **{variable: value}) as host:
        assert host.wait() != 0
    assert "MCP_APPROVAL_PAGE" in host.stderr


@pytest.mark.anyio
async def test_the_test_client_opens_no_page(desktop, monkeypatch):
    from tests.approval.desk import server

    monkeypatch.setenv("BROWSER", str(desktop.program))
    async with Client(server) as client:
        assert REFUSED in (await client.call_tool("refund", {"order": "A-17"})).text
    assert desktop.opened() == []


def test_the_call_command_asks_at_its_terminal(desktop):
    command = "-m", "arbormcp", "call", DESK, "refund", "order=A-17"
    with Child(*command, env=desktop.env) as child:
        child.process.stdin.close()
        assert child.wait() != 0
    assert "Refund this order?" in child.stderr
    assert desktop.opened() == desktop.done() == []


@pytest.mark.parametrize("gateway", ["", "2026-07-28"])
def test_a_remote_callers_question_never_opens_the_servers_browser(desktop, gateway):
    with serving_http(DESK, env=desktop.env | {"DESK_BEHIND_GATEWAY": gateway}) as web:
        result = web.ask(call("refund", {"order": "A-17"})).json()["result"]
    assert REFUSED in text_in(result)
    assert desktop.opened() == []


@pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="It acts as another user."
)
def test_another_user_who_has_the_address_is_refused(desktop, browser):
    visit = (
        "import os, sys, httpx\n"
        "client = httpx.Client(trust_env=False)\n"
        "print(client.get(sys.argv[1]).status_code)\n"
        "client.close(); client = httpx.Client(trust_env=False); os.setuid(65534)\n"
        "print(client.get(sys.argv[1]).status_code)"
    )
    with Host(desktop) as host:
        host.begin("refund", order="A-17")
        url = desktop.next_page()
        with Child("-c", visit, url) as other:
            assert [other.receive(), other.receive()] == [200, 403]
        assert "Approved" in browser.press("approve", url).text
