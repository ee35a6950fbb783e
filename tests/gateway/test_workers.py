"""Several workers must not split what an older server keeps for its one client."""

import pytest

from tests.config.rig import BACKEND, backend_table
from tests.support import KEY, call, free_port, serving_http, text_of, wait_until
from tests.support.commands import RUN, arbormcp, write
from tests.support.fleet import posix_only

pytestmark = posix_only

OLD = 'revision = "2025-11-25"'
OWN = "env.GIVEN = '${caller:id}'"
REFUSED = "stateless"
TWO_WORKERS = {
    "MCP_WORKERS": 2,
    "MCP_TRANSPORT": "http",
    "MCP_HTTP_HOST": "127.0.0.1",
    "MCP_API_KEY": KEY,
    "NO_PROXY": "127.0.0.1",
}


@pytest.fixture
def door(tmp_path):
    return lambda text: write(tmp_path / "door.toml", text)


def assert_refused(path):
    for command in "run", "check":
        done = arbormcp(command, path, env=TWO_WORKERS | {"PORT": free_port()})
        assert done.returncode == 1, done.stderr
        assert "'a'" in done.stderr and REFUSED in done.stderr


@pytest.mark.parametrize("lines", [[OLD], [OLD, "shared = true"], [OWN]], ids=str)
def test_copies_of_an_older_child_stop_the_start(door, lines):
    assert_refused(door(backend_table("a", *lines)))


def test_so_do_sessions_at_a_url(door):
    with serving_http(BACKEND) as web:
        table = f"[servers.a]\nurl = '{web.url}'\nauth = '${{MCP_API_KEY}}'\n"
        assert_refused(door(table + OLD))
        assert arbormcp("check", door(table), env=TWO_WORKERS).returncode == 0


@pytest.mark.parametrize(
    ("lines", "workers"),
    [
        ([OLD, "stateless = true"], 2),
        ([OWN, "stateless = true"], 2),
        ([], 2),
        ([OLD], 1),
    ],
    ids=str,
)
def test_harmless_copies_are_served_without_a_word(door, lines, workers):
    path, env = door(backend_table("a", *lines)), TWO_WORKERS | {"MCP_WORKERS": workers}
    assert arbormcp("check", path, env=env).returncode == 0
    with serving_http(*RUN, path, env=env) as web:
        assert text_of(web.ask(call("a_wipe")).json()) == "wiped"
        assert REFUSED not in web.child.stderr


def test_a_server_that_comes_up_late_is_not_served(door, tmp_path):
    late = tmp_path / "late.py"
    path = door(backend_table("a", OLD).replace(str(BACKEND), str(late)))
    with serving_http(*RUN, path, env=TWO_WORKERS) as web:
        wait_until(lambda: web.child.stderr.count("Serving ") == 2)
        late.symlink_to(BACKEND)
        wait_until(lambda: REFUSED in web.ask(call("a_wipe")).text)
        assert "wiped" not in web.ask(call("a_wipe")).text
