"""Child processes where no supervisor runs: on Windows, and in a frozen program."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext

import anyio
import psutil
import pytest

from arbormcp import Client, Remote
from arbormcp._client.http.headers_helper import HeadersHelper
from arbormcp._support.text import for_shell
from arbormcp.client import ConnectionFailed
from tests.client.website import serving
from tests.gateway.rig import is_running
from tests.support import Child, wait_until
from tests.support.commands import write

pytestmark = pytest.mark.anyio
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs cmd.exe")

SERVER = """
    import subprocess, sys
    from arbormcp import Server

    server = Server("child")

    @server.tool
    def arguments() -> list[str]:
        print("\\u2713 asked")
        return sys.argv[1:]

    @server.tool
    def spawn() -> int:
        sleep = "import time; time.sleep(90)"
        return subprocess.Popen([sys.executable, "-c", sleep]).pid

    server.run()
"""
CLIENT = """
    import sys, anyio
    from arbormcp import Client

    async def main():
        async with Client([sys.executable, sys.argv[1]]) as client:
            print((await client.call_tool("spawn")).text, flush=True)
            await anyio.sleep_forever()

    anyio.run(main)
"""


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "server.py", SERVER)


async def test_a_print_outside_the_code_page_does_no_harm(script, caplog):
    caplog.set_level("INFO", "arbormcp")
    child = Remote([sys.executable, script, "x"], env={"PYTHONIOENCODING": "cp1252"})
    async with Client(child) as client:
        assert (await client.call_tool("arguments")).structured_content == ["x"]
    assert "\u2713 asked" in caplog.text


async def test_a_frozen_program_starts_a_server_and_ends_its_descendants(
    script, monkeypatch
):
    command = [sys.executable, script]
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", "the-frozen-program")
    async with Client(command) as client:
        grandchild = int((await client.call_tool("spawn")).text)
        assert is_running(grandchild)
    await anyio.to_thread.run_sync(wait_until, lambda: not is_running(grandchild))


@on_windows
def test_a_killed_client_leaves_no_descendant(script, tmp_path):
    with Child(write(tmp_path / "client.py", CLIENT), script) as client:
        grandchild = client.receive()
        assert is_running(grandchild)
    wait_until(lambda: not is_running(grandchild))


@pytest.fixture
def shim(script):
    """A batch file that passes its arguments on, as npx.cmd does."""
    return write(
        script.with_name("the shim.cmd"), f'@"{sys.executable}" "{script}" %*\n'
    )


@on_windows
@pytest.mark.parametrize(
    "argument",
    [
        *("pkg@^1.2", "db?ssl=1&timeout=5", "a|b", "<in >out", "two words", ""),
        *("C:\\folder\\", "(x)", "50%", "p%40ss%21", "%PATH%", '{"a": "b & c"}'),
        *("!PATH!", 'a\\"b', "\u00e9\u2713"),
    ],
)
async def test_an_argument_of_a_batch_file_stays_text(shim, argument):
    if "%" in argument and "WINEPREFIX" in os.environ:
        pytest.skip("Wine's cmd.exe fills in variables twice, unlike that of Windows")
    async with Client([shim, argument, "last"]) as client:
        result = await client.call_tool("arguments")
    assert json.loads(result.text) == [argument, "last"]


@on_windows
async def test_a_batch_file_is_given_no_second_line(shim):
    with pytest.raises(ConnectionFailed, match="several lines"):
        await Client([shim, "one\necho two"]).__aenter__()


@on_windows
async def test_a_batch_file_is_found_as_on_other_systems(shim):
    by_name = Remote(["the shim", "a&b"], env={"PATH": str(shim.parent)})
    from_its_folder = Remote(["./the shim.cmd", "a&b"], cwd=shim.parent)
    for remote in by_name, from_its_folder, Remote([f"{shim}.", "a&b"]):
        async with Client(remote) as client:
            assert (await client.call_tool("arguments")).structured_content == ["a&b"]
    with pytest.raises(ConnectionFailed, match="could not be started"):
        await Client(["absent.cmd"]).__aenter__()


def test_a_command_for_pasting_keeps_its_words(tmp_path):
    script = write(tmp_path / "a b.py", "import sys; print(ascii(sys.argv[1:]))")
    words = ["a&b", "two words", "", "it's", '{"a": "b | c"}', "C:\\my folder\\", "^"]
    command = for_shell(sys.executable, str(script), *words)
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.stdout.strip() == ascii(words)


@pytest.mark.parametrize("fails", [True, False], ids=["cut short", "done"])
async def test_a_headers_helper_that_is_cut_short_leaves_no_process(tmp_path, fails):
    """One that succeeds may have started something to last, such as a browser."""
    helper = f"""
        import subprocess, sys
        sleep = [sys.executable, "-c", "import time; time.sleep(90)"]
        child = subprocess.Popen(sleep, stdout=subprocess.DEVNULL)
        with open("pid", "w") as file:
            file.write(str(child.pid))
        print("x" * 2**21 if {fails} else "{{}}")
    """
    write(tmp_path / "helper.py", helper)
    command = for_shell(sys.executable, "helper.py")
    auth = HeadersHelper(command, str(tmp_path), {}, {})
    outcome = pytest.raises(ConnectionFailed, match="1 MiB") if fails else nullcontext()
    with serving(lambda visit: visit.as_modern_server()) as site, outcome:
        async with Client(site.url, auth=auth):
            pass
    pid = int((tmp_path / "pid").read_text())
    if not fails:
        assert is_running(pid)
        psutil.Process(pid).kill()
    wait_until(lambda: not is_running(pid))
