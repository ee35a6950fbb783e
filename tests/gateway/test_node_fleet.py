"""Three frameworks' servers behind one gateway, each killed in turn under load."""

import json
import os
import shutil
import signal
import sys
import time
from collections import Counter

from tests.gateway.rig import GATEWAY_SERVER, HERE, is_running
from tests.support import PATIENCE, ROOT, Child, call, text_of

IN_FLIGHT = 8  # For each server.
MAX_CALLS = 100_000


class Load:
    """Keeps calls open to every server, over the gateway's stdio."""

    def __init__(self, gateway, names):
        self.gateway = gateway
        self.sent = []  # The server of each call, by its id.
        self.open = set()
        self.failures = {}  # The text of each, by its id.
        self.successes = Counter()
        self.pids = {}
        self.idle = [*names] * IN_FLIGHT

    def run_until(self, condition):
        deadline = time.monotonic() + 2 * PATIENCE
        while not condition():
            assert time.monotonic() < deadline and len(self.sent) < MAX_CALLS
            for name in self.idle:
                id = len(self.sent)
                self.sent.append(name)
                self.open.add(id)
                self.gateway.send(call(f"{name}_note", {"id": id}, id=id))
            self.idle = []
            # Until a success, so that calls to a dead server are not sent in a spin.
            while self.open:
                name, succeeded = self.take(self.gateway.receive())
                self.idle.append(name)
                if succeeded:
                    break

    def take(self, reply):
        id = reply["id"]
        self.open.remove(id)  # A second answer would fail here.
        name = self.sent[id]
        if reply["result"].get("isError"):
            self.failures[id] = text_of(reply)
            return name, False
        echoed, self.pids[name] = map(int, text_of(reply).split())
        assert echoed == id
        self.successes[name] += 1
        return name, True

    def kill(self, name):
        """Kill a server, and go on until its successor is serving."""
        pid, earlier = self.pids[name], set(self.failures)
        os.kill(pid, signal.SIGKILL)
        before = self.successes.copy()
        self.run_until(lambda: self.pids[name] != pid)
        assert all(self.successes[other] > before[other] for other in self.pids)
        goal = self.successes[name] + 5 * IN_FLIGHT
        self.run_until(lambda: self.successes[name] > goal)
        return {id: self.failures[id] for id in self.failures.keys() - earlier}


def test_each_call_has_one_answer_and_only_the_killed_server_loses_any(tmp_path):
    ledger = tmp_path / "ledger"
    ledger.touch()
    typescript = ROOT / "tests" / "conformance" / "gateway_server.mjs"
    commands = {
        "typescript": [shutil.which("node"), str(typescript)],
        "official": [sys.executable, str(HERE / "ledger_server.py"), "official"],
        "ours": [sys.executable, str(HERE / "ledger_server.py"), "ours"],
    }
    remotes = {
        name: {"target": command, "env": {"LEDGER": str(ledger)}, "required": True}
        for name, command in commands.items()
    }
    with Child(GATEWAY_SERVER, env={"REMOTES": json.dumps(remotes)}) as gateway:
        load = Load(gateway, commands)
        load.run_until(lambda: all(load.successes[name] > 20 for name in commands))
        assert load.failures == {}
        for name in commands:
            lost = load.kill(name)
            assert {load.sent[id] for id in lost} == {name}
            assert all(f"'{name}' failed" in text for text in lost.values())
        failed = len(load.failures)
        while load.open:
            load.take(gateway.receive())
        assert len(load.failures) == failed
        assert gateway.rest() == []
        assert not any(map(is_running, load.pids.values()))

    ran = Counter(map(int, ledger.read_text().split()))
    assert max(ran.values()) == 1
    assert ran.keys() >= set(range(len(load.sent))) - load.failures.keys()
    spared = {id for id, text in load.failures.items() if "did not run" in text}
    assert spared and not spared & ran.keys()
    assert any("may have run" in text for text in load.failures.values())
    print(f"{len(load.sent)} calls, {len(load.failures)} failed, {len(spared)} not run")
