"""Runs durable tasks and `once` calls under faults, and checks the recorded history.

The seed fixes the faults, their order and the lengths of the calls. How they interleave
is up to the machine. Each fault strikes while its share of the calls is being accepted.
"""

import json
import queue
import random
import re
import signal
import socket
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from itertools import islice
from pathlib import Path
from uuid import uuid4

from tests.support import (
    KEY,
    Child,
    call,
    free_port,
    headers_for,
    request,
    wait_until,
)
from tests.support.fleet import HOSTS, STATE_KEY, TASKS
from tests.support.stores import PERSISTENT, Watched, has_replicas

SERVER = Path(__file__).with_name("faults_server.py")
WORKER_FAULTS = ["kill", "deploy", "pause", "cut_clients"]
REDIS_FAULTS = ["restart_redis", "fail_over", "lose_primary", "cut_redis"]
# In SQLite, a frozen process may hold the lock that all others need.
ALL_FAULTS = [*WORKER_FAULTS, "freeze", *REDIS_FAULTS]

LONGEST_CALL = 0.4
TASKS_PER_PAYMENT = 10
CLIENT_TIMEOUT = 1.0
PAUSE = 0.1  # before a client tries again
TIME_TO_END = 60
INVALID_PARAMS = -32602
DENIAL = re.compile("did not run|not started|was not run|not been carried out")


@dataclass
class History:
    """What clients were told, and what the tools did."""

    faults: Counter = field(default_factory=Counter)
    accepted: dict = field(default_factory=dict)  # task id: its number
    outcomes: dict = field(default_factory=lambda: defaultdict(list))  # by task id
    replies: list = field(default_factory=list)  # to payments: number, attempt, reply
    effects: list = field(default_factory=list)  # tool, number, run or attempt

    def violations(self):
        return [*self._of_tasks(), *self._of_payments()]

    def _of_tasks(self):
        runs = {(number, run) for tool, number, run in self.effects if tool == "export"}
        for id, number in self.accepted.items():
            seen = self.outcomes[id]
            if len(seen) < 2:  # It is read when it ends, and again after all faults.
                yield f"task {number} did not end, or did not stay ended: {seen}"
            elif len(set(seen)) > 1:
                yield f"task {number} has two outcomes: {seen}"
            elif (number, seen[0][1]) not in runs and "crashed 3" not in seen[0][1]:
                yield f"task {number} has an outcome that no run gave: {seen[0]}"

    def _of_payments(self):
        paid_by = defaultdict(list)
        for tool, number, attempt in self.effects:
            if tool == "pay":
                paid_by[number].append(attempt)
        for number, attempts in paid_by.items():
            if len(attempts) > 1:
                yield f"payment {number} took effect twice"
        for number, attempt, reply in self.replies:
            if DENIAL.search(json.dumps(reply)) and attempt in paid_by[number]:
                yield f"payment {number} ran, and was told otherwise: {reply}"
            if is_success(reply) and [first_text(reply["result"])] != paid_by[number]:
                yield f"payment {number} has a result that no run gave: {reply}"

    def summary(self):
        texts = [json.dumps(reply) for _, _, reply in self.replies]
        statuses = Counter(seen[0][0] for seen in self.outcomes.values() if seen)
        return {
            "faults": self.faults.total(),
            "tasks accepted": len(self.accepted),
            "tasks completed": statuses["completed"],
            "failed by three crashes": statuses["failed"],
            "once calls answered": len(texts),
            "did not run again": sum("did not run again" in text for text in texts),
            "may have run": sum("may have run" in text for text in texts),
        }


def first_text(result):
    return result["content"][0]["text"]


def is_success(reply):
    return "result" in reply and not reply["result"].get("isError")


class Worker:
    """A server process at a port that its successors keep."""

    def __init__(self, env):
        self.port = free_port()
        self.env = env | {"PORT": self.port}
        self.start()

    def start(self):
        self.child = Child(SERVER, env=self.env)

    def wait_until_listening(self):
        def listens():
            assert self.child.process.poll() is None, self.child.stderr
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listens, "a worker to listen")

    def send_signal(self, number):
        self.child.process.send_signal(number)

    def end(self, number):
        with self.child:
            self.send_signal(number)
            self.child.wait()

    def replace(self, number):
        self.end(number)
        assert "Traceback" not in self.child.stderr, self.child.stderr
        self.start()
        self.wait_until_listening()


class Clients:
    """Each request goes to any worker, on a connection that may be cut."""

    def __init__(self, workers):
        self.ports = [worker.port for worker in workers]
        self.connections = {}
        self.harmed = set()  # Ports that a load balancer would soon avoid.

    def ask(self, message, *, astray=0):
        """The reply or None. `astray` is the chance of not avoiding harmed workers."""
        avoided = () if random.random() < astray else self.harmed
        port = random.choice([p for p in self.ports if p not in avoided] or self.ports)
        connection = self.connections.setdefault(
            (threading.get_ident(), port),
            HTTPConnection("127.0.0.1", port, timeout=CLIENT_TIMEOUT),
        )
        headers = headers_for(message) | {
            "Authorization": f"Bearer {KEY}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        try:
            connection.request("POST", "/mcp", json.dumps(message).encode(), headers)
            body = connection.getresponse().read()
            return json.loads(body.rpartition(b"\ndata:")[2].removeprefix(b"data:"))
        except (OSError, HTTPException, ValueError):
            connection.close()
            return None

    def cut(self):
        for connection in list(self.connections.values()):
            with suppress(OSError, AttributeError):
                connection.sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        for connection in self.connections.values():
            connection.close()


class Trial:
    """One run. Each fault is the method of its name."""

    def __init__(self, stack, directory, seed, store, env):
        self.history, self.chance = History(), random.Random(seed)
        self.file = directory / "history"
        self.file.touch()
        url = f"sqlite:///{directory / 'store.db'}"
        if store == "redis":
            settings = *PERSISTENT, "--min-replicas-to-write", 1
            self.redis = Watched(stack, directory, *settings)
            url = self.redis.url
        env = env | {
            "HISTORY": self.file,
            "MCP_TRANSPORT": "http",
            "MCP_HTTP_HOST": "127.0.0.1",
            "MCP_API_KEY": KEY,
            "MCP_STORE_URL": url,
            "MCP_STATE_KEY": STATE_KEY,
            "MCP_GRACE_PERIOD": 0.1,
        }
        self.workers, self.unharmed = [], queue.SimpleQueue()
        for host in "uvicorn", "trio", "asyncio", "uvicorn-trio":
            self.workers.append(Worker(env | HOSTS[host]))
            stack.callback(self.workers[-1].end, signal.SIGKILL)
        for worker in self.workers:
            worker.wait_until_listening()
        for worker in self.workers[1:]:  # One is always left, in turn.
            self.unharmed.put(worker)
        self.spared = self.workers[0]
        self.clients = Clients(self.workers)
        stack.callback(self.clients.close)
        self.starters, self.payers, self.pollers, self.harmers = (
            stack.enter_context(ThreadPoolExecutor(size)) for size in (24, 24, 16, 4)
        )
        self.is_over = False
        stack.callback(setattr, self, "is_over", True)
        self.pending = []

    def run(self, tasks, faults):
        for index, fault in enumerate(faults):
            share = range(
                index * tasks // len(faults), (index + 1) * tasks // len(faults)
            )
            calls = [(n, self.chance.random() * LONGEST_CALL) for n in share]
            for payment in calls[::TASKS_PER_PAYMENT] * 2:  # by two clients at once
                self.pending.append(self.payers.submit(self.pay, *payment))
            starts = [self.starters.submit(self.start_task, *one) for one in calls]
            self.pending += starts
            for start in islice(as_completed(starts), len(starts) * 2 // 3):
                start.result()
            getattr(self, fault)()
            self.history.faults[fault] += 1
        while self.pending:
            self.pending.pop(0).result()
        # A worker that still means to write does so now, and a new one reads it all.
        list(self.harmers.map(lambda w: w.replace(signal.SIGTERM), self.workers))
        list(self.starters.map(self.read_outcome, self.history.accepted))
        lines = self.file.read_text().splitlines()
        self.history.effects = [json.loads(line) for line in lines]
        return self.history

    # What clients do.

    def attempts(self):
        deadline = time.monotonic() + TIME_TO_END
        while time.monotonic() < deadline and not self.is_over:
            yield
            time.sleep(PAUSE)

    def start_task(self, number, seconds):
        arguments = {"number": number, "seconds": seconds}
        for _ in self.attempts():
            reply = self.clients.ask(call("export", arguments, capabilities=TASKS))
            if id := (reply or {}).get("result", {}).get("taskId"):
                self.history.accepted[id] = number
                self.pending.append(self.pollers.submit(self.read_outcome, id))
                return
        raise AssertionError(f"no worker accepts a task: {reply}")

    def read_outcome(self, id):
        message = request("tasks/get", {"taskId": id}, capabilities=TASKS)
        for _ in self.attempts():
            reply = self.clients.ask(message) or {}
            task, error = reply.get("result", {}), reply.get("error", {})
            if error.get("code") == INVALID_PARAMS:
                outcome = "unknown", error["message"]
            elif task.get("status") == "completed":
                outcome = "completed", first_text(task["result"])
            elif task.get("status", "working") != "working":
                outcome = task["status"], task.get("statusMessage", "")
            else:
                continue
            self.history.outcomes[id].append(outcome)
            return

    def pay(self, number, seconds):
        for _ in self.attempts():
            meta = {"attempt": uuid4().hex}
            arguments = {"number": number, "seconds": seconds}
            if reply := self.clients.ask(call("pay", arguments, meta=meta), astray=0.2):
                self.history.replies.append((number, meta["attempt"], reply))
                if is_success(reply) or "may have run" in json.dumps(reply):
                    return
        raise AssertionError(f"payment {number} gets no final answer: {reply}")

    # Faults of workers and clients. Others follow while a worker's lasts.

    def harm(self, harm):
        worker, self.spared = self.spared, self.unharmed.get()
        self.clients.harmed.add(worker.port)

        def run():
            try:
                harm(worker)
            finally:
                self.clients.harmed.remove(worker.port)
                self.unharmed.put(worker)

        self.pending.append(self.harmers.submit(run))

    def stop_while(self, wait):
        def stop(worker):
            worker.send_signal(signal.SIGSTOP)
            try:
                wait()
            finally:
                worker.send_signal(signal.SIGCONT)

        self.harm(stop)

    def kill(self):
        self.harm(lambda worker: worker.replace(signal.SIGKILL))

    def deploy(self):
        self.harm(lambda worker: worker.replace(signal.SIGTERM))

    def pause(self):
        """For about as long as a lease, so that it wakes in the midst of a takeover."""
        seconds = self.chance.uniform(0.5, 2.5)
        self.stop_while(lambda: time.sleep(seconds))

    def freeze(self):
        """Until others have finished its tasks, and clients have seen that."""
        outcomes = self.history.outcomes
        unfinished = [id for id in list(self.history.accepted) if not outcomes.get(id)]

        def wait():
            for _ in self.attempts():
                if all(map(outcomes.get, unfinished)):
                    return

        self.stop_while(wait)

    def cut_clients(self):
        self.clients.cut()

    # Faults of Redis. It is whole again before the next.

    def cut_redis(self):
        self.redis.roles()[0].command("CLIENT", "KILL", "TYPE", "normal")

    def restart_redis(self):
        primary, _ = self.redis.roles()
        primary.stop()
        primary.start(*self.redis.options)
        wait_until(lambda: has_replicas(primary, 1), "the replica")

    def fail_over(self):
        self.redis.follow(*self.redis.fail_over())

    def lose_primary(self):
        self.redis.roles()[0].stop()
        old, new = self.redis.fail_over()
        old.start(*self.redis.options, "--replicaof", "127.0.0.1", new.port)
        wait_until(lambda: has_replicas(new, 1), "the replica")


def run_trial(directory, *, seed, tasks, faults, store="redis", env=None):
    """Gives the `History`. `faults` are names, which the seed shuffles."""
    with ExitStack() as stack:
        trial = Trial(stack, directory, seed, store, env or {})
        return trial.run(tasks, trial.chance.sample(faults, len(faults)))
