from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import Child, serving_http, wait_until
from tests.support.fleet import STATE_KEY
from tests.support.stores import store_url

SERVER = Path(__file__).with_name("jobs_server.py")


class Jobs:
    """Starts copies of `jobs_server.py`, and watches and steers their handlers."""

    script = SERVER

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        (folder / "ledger").touch()
        self.env = {
            "JOBS": str(folder),
            "XDG_STATE_HOME": str(folder / "state"),
            "LOCALAPPDATA": str(folder / "state"),
        }

    def use_store(self, kind):
        url = self.stack.enter_context(store_url(kind, self.folder))
        self.env |= {"MCP_STORE_URL": url, "MCP_STATE_KEY": STATE_KEY}

    def over_http(self, port=None, **env):
        env = self.env | {"MCP_API_KEY": ""} | env
        web = self.stack.enter_context(serving_http(SERVER, env=env, port=port))
        web.headers["Authorization"] = "Bearer secret-of-ada"
        return web

    def over_stdio(self, **env):
        return self.stack.enter_context(Child(SERVER, env=self.env | env))

    def lines(self, name=""):
        lines = (self.folder / "ledger").read_text().splitlines()
        return [line for line in lines if line.startswith(name)]

    def seen(self, line, times=1):
        wait_until(lambda: self.lines().count(line) >= times, repr(line))

    def release(self, *names):
        for name in names:
            (self.folder / name).touch()


@pytest.fixture
def jobs(tmp_path):
    with ExitStack() as stack:
        yield Jobs(tmp_path, stack)
