"""`MCP_DEBUG` names the handler that blocks the event loop."""

from pathlib import Path

from tests.support import PREFIX, Child, call, initialize, legacy, text_of

BLOCKER = Path(__file__).with_name("blocking_server.py")


def test_debug_names_the_handler_and_ctx_client_the_client(backend):
    command = ["-m", "arbormcp", "run", "--debug", "--tools", "-spare", BLOCKER]
    with Child(*command, env={"MCP_BACKEND": backend}) as child:
        client = {PREFIX + "clientInfo": {"name": "editor", "version": "2.1"}}
        assert text_of(child.ask(call("who", meta=client))) == "editor 2.1"
        assert text_of(child.ask(call("who"))) == "unknown"
        assert "Unknown tool" in child.ask(call("spare"))["error"]["message"]
        child.ask(call("polite"))
        child.ask(call("rude"))
        child.logged("rude is blocking the event loop")
        line = BLOCKER.read_text().splitlines().index("    time.sleep(0.5)") + 1
        assert f"blocking_server.py:{line}" in child.stderr
        assert "polite is" not in child.stderr
        child.ask(initialize())
        assert text_of(child.ask(legacy("tools/call", {"name": "who"}))) == "test 1"
