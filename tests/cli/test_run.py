"""`run`: targets, flags and reloading."""

import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from arbormcp import __version__
from tests.support import (
    SAMPLE,
    Child,
    call,
    request,
    serving_http,
    text_of,
    wait_until,
)
from tests.support.commands import RUN, arbormcp, complaint, output, write
from tests.support.fleet import posix_only

SHAPES = """
    from arbormcp import Server, service, tool
    print("noise")
    first, second = Server("first"), Server("second")

    @service("classy")
    class Classy:
        @tool
        def hello(self) -> str: ...

    def make():
        return Server("made")

    async def make_later(): ...
    number = 5
"""


def name_served(target, **options):
    done = arbormcp("run", target, "--announce", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split('"')[3]


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("shapes.py:second", "second"),
        ("shapes:Classy", "classy"),
        ("shapes:make", "made"),
    ],
)
def test_a_name_is_a_server_a_class_or_a_factory(tmp_path, target, name):
    write(tmp_path / "shapes.py", SHAPES)
    assert name_served(target, cwd=tmp_path) == name


def test_a_file_imports_its_neighbours_whatever_it_is_called(tmp_path):
    write(tmp_path / "my app" / "near.py", "NAME = 'near'")
    file = write(
        tmp_path / "my app" / "time.py",
        "import arbormcp, near\nx = arbormcp.Server(near.NAME)",
    )
    assert name_served(file) == "near"


def test_a_file_in_a_package_can_import_relatively(tmp_path):
    write(tmp_path / "shop" / "__init__.py", "NAME = 'packaged'")
    file = write(
        tmp_path / "shop" / "main.py",
        "import arbormcp\nfrom . import NAME\nx = arbormcp.Server(NAME)",
    )
    assert name_served(file) == "packaged"


def test_prints_at_import_stay_out_of_the_protocol(tmp_path, backend):
    file = write(tmp_path / "shapes.py", SHAPES)
    with Child(*RUN, f"{file}:first", "--backend", backend) as child:
        assert child.ask(request("tools/list"))["result"]["tools"] == []
        assert child.rest() == []
        assert "noise" in child.stderr


def test_run_imports_only_what_stdio_needs(tmp_path):
    source = """
        import arbormcp, atexit, sys
        x = arbormcp.Server("x")
        atexit.register(lambda: print(*sys.modules))
    """
    loaded = set(arbormcp("run", write(tmp_path / "x.py", source)).stderr.split())
    assert "arbormcp._cli.run" in loaded
    assert not loaded & {
        "httpx",
        "hypercorn",
        "trio",
        "watchfiles",
        "tomllib",
        "importlib.metadata",
        "arbormcp._client",
    }


def test_a_flag_beats_the_environment_and_the_code(tmp_path):
    source = """
        import anyio, arbormcp
        limits = arbormcp.Limits(call_timeout=500, max_body_bytes=400)
        server = arbormcp.Server("x", limits=limits)

        @server.tool
        async def wait(text: str = "") -> None:
            await anyio.sleep_forever()
    """
    flags = "--call-timeout", "0.05", "--transport", "STDIO"
    env = {"MCP_CALL_TIMEOUT": 300, "MCP_TRANSPORT": "http"}
    with Child(*RUN, write(tmp_path / "x.py", source), *flags, env=env) as child:
        assert "timed out after 0.05 s" in text_of(child.ask(call("wait")))
        assert "400" in child.ask(call("wait", {"text": "x" * 500}))["error"]["message"]


def test_help_and_version():
    assert output("--version") == f"arbormcp {__version__}\n"
    assert "arbormcp call server.py" in output("--help")
    flags = output("run", "--help")
    for flag in (
        "--host",
        "--workers",
        "--tls-keyfile",
        "--log-level",
        "--oauth-issuer",
        "--grace-period",
    ):
        assert flag in flags
    for secret in ("API_KEY", "STATE_KEY", "STORE_URL"):
        assert secret not in flags


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["serve"], 2, "Choose from: run, call"),
        (["run", SAMPLE, "--port", "http"], 2, "--port: must be a whole number"),
        (["run", "missing.py"], 1, "There is no file missing.py"),
        (["run", "missing"], 1, "No module named 'missing'"),
        (["run", "shapes.py"], 1, "several servers: first, second"),
        (["run", "shapes.py:third"], 1, "nothing named 'third'"),
        (["run", "shapes.py:number"], 1, "gives 'int'"),
        (["run", "shapes.py:make_later"], 1, "plain `def`"),
        (
            ["run", SAMPLE, "--transport", "http", "--host", "127.0.0.1"],
            1,
            "MCP_API_KEY",
        ),
        (["run", SAMPLE, "--port", "9000"], 1, "need --transport http"),
        (["check", "localhost:8080/mcp"], 1, "http://localhost:8080/mcp"),
        (["call", SAMPLE, "add", "--a", "1"], 2, "name=value"),
        (["run", SAMPLE, "--reload"], 1, "--transport http"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, args, status, words):
    write(tmp_path / "shapes.py", SHAPES.replace('print("noise")', ""))
    assert words in complaint(*args, status=status, cwd=tmp_path)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            "raise OSError('postgres://app:hunter2@db\\nis down')",
            "OSError: postgres://app:",
        ),
        ("json.loads('')", "JSONDecodeError"),
        ("def (", "SyntaxError"),
        ("arbormcp.Server('x').tool(len, timeout=-1)", "timeout="),
        ("arbormcp.Server('x').run()", "__main__"),
    ],
)
def test_a_failing_module_is_blamed_by_file_and_line(tmp_path, line, words):
    said = complaint(
        "run", write(tmp_path / "broken.py", f"import arbormcp, json\n{line}")
    )
    assert "broken.py:2: " in said
    assert words in said
    assert "hunter2" not in said


@posix_only
def test_reload_follows_edits_survives_a_broken_one_and_stops_its_child(tmp_path):
    source = """
        import arbormcp, sys, word
        def lifespan():
            yield
            print("<cleanup>", file=sys.stderr)
        server = arbormcp.Server("x", lifespan=lifespan)
        server.tool(lambda: word.WORD, name="word")
    """
    word = write(tmp_path / "word.py", "WORD = 'one'")
    with serving_http(*RUN, write(tmp_path / "x.py", source), "--reload") as web:

        def served():
            with suppress(httpx.TransportError, KeyError):
                return text_of(web.ask(call("word")).json())

        try:
            assert served() == "one"
            word.write_text("WORD = (")
            web.child.logged("word.py:1: SyntaxError")
            word.write_text("WORD = 'two'")
            wait_until(lambda: served() == "two", "the new code")
            cleanups = web.child.stderr.count("<cleanup>")
        finally:
            web.child.process.terminate()
            status = web.child.wait()
        assert (status, served()) == (0, None)
        assert web.child.stderr.count("<cleanup>") == cleanups + 1


def test_a_closed_pipe_is_no_error_worth_a_traceback():
    command = [sys.executable, "-m", "arbormcp", "config", SAMPLE]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_debug_is_a_setting(tmp_path):
    source = "import arbormcp, os\nx = arbormcp.Server(os.environ['MCP_DEBUG'])"
    said = output("run", write(tmp_path / "x.py", source), "--debug", "--announce")
    assert said.split('"')[3] == "true"
