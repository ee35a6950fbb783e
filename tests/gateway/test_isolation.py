"""Several principals use every channel at once, and none gets another's data."""

import random
import re
from collections import defaultdict
from contextlib import ExitStack

import anyio
import pytest

from arbormcp import Client, Error, Remote
from tests.gateway.rig import HERE, LEGACY, MODERN
from tests.support import PATIENCE, serving_http
from tests.support.fleet import STATE_KEY, Redis, round_robin

pytestmark = pytest.mark.anyio

PEOPLE = {"ann": MODERN, "bob": LEGACY, "cy": MODERN}
MOUNTS = ("old", "new")
ROUNDS = 3

# `old` is each principal's own for its revision, and `new` for its environment.
GATEWAY = f"""
import sys
from arbormcp import HTTPConfig, Remote, Server
from arbormcp.auth import APIKey
from arbormcp.retry import Backoff

command = [sys.executable, sys.argv[1]]
restart = Backoff(initial_delay=0.05, max_delay=0.2)
env = {{"TOKEN": lambda ctx: f"token-of-{{ctx.principal.id}}"}}
server = Server("gateway")
old = Remote(command, revision="{LEGACY}", restart=restart, required=True)
server.mount(old, "old")
server.mount(Remote(command, env=env, restart=restart), "new")
keys = [APIKey(name, f"the-long-key-of-{{name}}") for name in {list(PEOPLE)}]
server.run("http", http=HTTPConfig(auth=keys))
"""


class Person:
    """Marks all that it sends, and notes the marks in all that it gets, by channel."""

    def __init__(self, name, url):
        self.mark = f"mark-{name}"
        self.seen = defaultdict(set)
        self.client = Client(
            Remote(url, auth=f"the-long-key-of-{name}"),
            revision=PEOPLE[name],
            answers=self.answer,
            on_log=lambda message: self.note("logs", message),
        )

    def note(self, channel, data):
        self.seen[channel].update(re.findall(r"mark-[a-z]+", repr(data)))

    def answer(self, question):
        self.note("questions", question)
        if "message" in question:
            return f"answer-{self.mark}"
        return [f"file:///{self.mark}"]

    async def call(self, tool, **options):
        return await self.client.call_tool(tool, {"mark": self.mark}, **options)

    async def work(self, mount):
        result = await self.call(
            f"{mount}_work", on_progress=lambda one: self.note("progress", one)
        )
        self.note("results", result)
        for link in result.content[1:]:
            self.note("links", await self.client.read_resource(link.uri))

    async def ask(self, mount):
        text = (await self.call(f"{mount}_ask")).text
        self.note("answers", re.findall(r"answer-\S+", text))
        self.note("roots", re.findall(r"file:\S+", text))

    async def give_up(self, mount):
        with anyio.move_on_after(0.1):
            await self.call(f"{mount}_linger")

    async def job(self, mount):
        self.note("tasks", await self.call(f"{mount}_job"))

    async def publish(self, mount):
        await self.call(f"{mount}_publish")
        self.note("listings", await self.client.list_tools())

    async def kill(self, mount):
        self.note("errors", await self.client.call_tool(f"{mount}_die"))

    async def attempt(self, step, mount):
        try:
            with anyio.fail_after(2 * PATIENCE):
                await step(mount)
        except Error as error:
            self.note("errors", error)

    async def listen(self, task_status):
        """To everyone's resources, of which only its own should be heard."""
        uris = [f"note://mark-{name}" for name in PEOPLE]
        async with self.client.listen(uris, lists=False) as changes:
            task_status.started()
            async for change in changes:
                self.note("subscriptions", change)

    async def run(self, chance):
        steps = self.work, self.ask, self.give_up, self.job, self.publish

        async def use_everything(*more):
            todo = [(step, mount) for step in steps for mount in MOUNTS] + [*more]
            chance.shuffle(todo)
            async with anyio.create_task_group() as group:
                for step, mount in todo:
                    group.start_soon(self.attempt, step, mount)

        async with self.client:
            # A restart is announced as a change of every subscribed resource, so the
            # children are killed only after the subscriptions have ended.
            async with anyio.create_task_group() as group:
                await group.start(self.listen)
                for _ in range(ROUNDS):
                    await use_everything()
                group.cancel_scope.cancel()
            for round in range(ROUNDS):
                await use_everything((self.kill, MOUNTS[round % 2]))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_no_mark_reaches_another_principal(anyio_backend, tmp_path):
    redis = Redis(tmp_path)
    redis.start()
    env = {"MCP_STORE_URL": redis.url, "MCP_STATE_KEY": STATE_KEY, "MCP_API_KEY": ""}
    with ExitStack() as stack:
        stack.callback(redis.stop)
        workers = [
            stack.enter_context(
                serving_http(
                    "-c",
                    GATEWAY,
                    HERE / "marking_server.py",
                    env=env | {"MCP_BACKEND": backend},
                )
            )
            for backend in ("asyncio", "trio")
        ]
        port = stack.enter_context(round_robin(*(web.port for web in workers)))
        people = [Person(name, f"http://127.0.0.1:{port}/mcp") for name in PEOPLE]
        async with anyio.create_task_group() as group:
            for seed, person in enumerate(people):
                group.start_soon(person.run, random.Random(seed))
        assert not any("Traceback" in web.child.stderr for web in workers)

    channels = "results logs progress questions answers roots links subscriptions"
    channels += " tasks listings"
    for person in people:
        assert person.seen.pop("errors", set()) <= {person.mark}
        assert person.seen == {channel: {person.mark} for channel in channels.split()}
