"""The sink owns the root logger and stderr, so it is tested in child processes."""

import json
import logging
import os
import re
import subprocess
import sys
from textwrap import dedent

import pytest

from arbormcp.logging import get_logger
from tests.support.scripted_http import Upstream

PRELUDE = """
import logging, os, sys
from arbormcp.logging import *
from arbormcp._log.sink import flush
from arbormcp._support.log_setup import configure_default
log = get_logger("shop")
"""


def start(code, *args, **env):
    command = [sys.executable, "-c", PRELUDE + dedent(code), *map(str, args)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=os.environ | env, encoding="utf-8", **pipes)


def run(code, *args, **env):
    child = start(code, *args, **env)
    out, err = child.communicate(timeout=60)
    assert (child.returncode, out) == (0, ""), err
    return err


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_other_names_for_levels():
    names = ["TRACE", "verbose", "notice", "Warn", "severe", "emergency", "off", "30"]
    levels = run(f"""
        for name in {names}:
            os.environ["MCP_LOG_LEVEL"] = name
            configure()
            print(logging.root.level, file=sys.stderr)
    """)
    assert levels.split() == ["10", "10", "20", "30", "40", "50", "51", "30"]


def test_text_line_and_level():
    err = run("""
        configure(level=" WARNING ")
        log.info("hidden")
        log.warning("%d left", 3, sku="a b", n=1, token="t")
    """)
    stamp = r"\d{4}-\d\d-\d\dT[\d:.]{12}Z"
    assert re.fullmatch(
        stamp + r" WARNING \[shop\] 3 left sku='a b' n=1 token=\[REDACTED\]\n", err
    )


def test_json_carries_the_call_and_any_field():
    first, second, third, fourth = records(
        run("""
        from types import SimpleNamespace
        from arbormcp._wire.ambient import current_call
        configure(format="json")
        log.info("odd", keys={(1, 2): 3})
        log.info("\\ud800 %d", "token=s3", big="x" * 200_000)
        who = {"log_id": "c0ffee", "peer": SimpleNamespace(owner="ada")}
        current_call.set(
            SimpleNamespace(id=7, method="tools/call", name="refund", **who)
        )
        log.info("hi", level="mine", msg={"n": [float("nan")]})
        logging.getLogger("other").error("ho", extra={"password": "p"})
    """)
    )
    assert first["fields"] == "{'keys': {(1, 2): 3}}"
    assert "cannot be formatted" in second["message"] and "s3" not in second["message"]
    assert "characters cut" in second["fields"]
    del third["time"], fourth["time"]
    assert third.pop("pid") == fourth.pop("pid") > 0
    call = {"request_id": 7, "tool": "refund", "id": "c0ffee", "principal": "ada"}
    fields = {"level_": "mine", "msg": {"n": [None]}}
    assert third == {
        "level": "info",
        "context": "shop",
        "message": "hi",
        **call,
        **fields,
    }
    assert fourth == {
        "level": "error",
        "context": "other",
        "message": "ho",
        **call,
        "password": "[REDACTED]",
    }


@pytest.mark.parametrize("format", ["text", "json"])
def test_a_record_cannot_forge_another(format):
    code = """
        configure()
        forged = "a\\nFORGED\\rFORGED\\u2028FORGED\\x85FORGED\\x1b[2J"
        log = get_logger(forged)
        log.error(forged, exc_info=ValueError(forged), **{forged: forged})
        logging.getLogger("other").error(forged, exc_info=ValueError(forged))
    """
    err = run(code, MCP_LOG_FORMAT=format)
    assert len([line for line in err.splitlines() if not line.startswith("    ")]) == 2
    assert "FORGED" in err and "\x1b" not in err


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


def test_other_libraries_and_warnings_are_redacted(upstream):
    code = """
        import httpx, httpx2, warnings
        configure(level="debug")
        url = sys.argv[1].replace("//", "//me:hunter2@") + "/x?api_key=hunter2"
        httpx.get(url), httpx2.get(url)
        warnings.warn(f"slow: {url}")
        logging.getLogger("db").error("failed", exc_info=OSError(url))
        logging.getLogger("db").error("%d", url)
    """
    err = run(code, upstream.url)
    assert "hunter2" not in err
    assert all(
        mark in err
        for mark in ("[httpx] HTTP", "[httpx2] HTTP", "UserWarning: slow", "OSError")
    )


def test_a_hosts_own_handlers_get_redacted_records(caplog):
    url = "postgres://app:" + "hunter2@db"
    try:
        raise ExceptionGroup("all", [OSError(url)])
    except Exception:
        get_logger("shop").exception("lost %s\nnext", url, password="hunter2")
    (record,) = caplog.records
    assert "hunter2" not in caplog.text + repr(vars(record))
    assert "OSError: postgres://app:[REDACTED]@db" in caplog.text
    assert (
        record.getMessage()
        == "lost postgres://app:[REDACTED]@db\\nnext password=[REDACTED]"
    )
    assert (record.name, record.levelno, record.pathname) == (
        "arbormcp.shop",
        logging.ERROR,
        __file__,
    )


def test_the_hosts_logging_is_left_alone():
    err = run("""
        import threading, arbormcp.retry
        assert not logging.root.handlers and threading.active_count() == 1
        assert not {"httpx", "logging.handlers", "random", "hashlib"} & set(sys.modules)
        logging.basicConfig(format="host: %(message)s")
        configure_default(level="debug")
        log.info("hidden"), log.error("shown")
    """)
    assert err == "host: shown\n"


def test_a_flag_beats_the_environment_and_the_first_setup_stands(tmp_path):
    code = """
        configure_default(level="debug")
        configure_default(level="error")
        log.debug("shown")
    """
    assert (
        run(
            code,
            MCP_LOG_LEVEL="error",
            MCP_LOG_FORMAT=" JSON ",
            MCP_LOG_DIR=f"{tmp_path}/new",
        )
        == ""
    )
    assert [
        record["message"] for record in records((tmp_path / "new/mcp.log").read_text())
    ] == ["shown"]


def test_configuring_again_replaces_the_sink():
    err = run(
        "configure(); log.info('one'); configure(format='json'); log.info('two')",
        MCP_LOG_LEVEL="",
    )
    first, second = err.splitlines()
    assert first.endswith("[shop] one") and json.loads(second)["message"] == "two"


@pytest.mark.parametrize("variable", ["MCP_LOG_LEVEL", "MCP_LOG_FORMAT", "MCP_LOG_DIR"])
def test_a_bad_variable_is_named(variable):
    _, err = start("configure_default()", **{variable: __file__}).communicate(
        timeout=60
    )
    assert f"StartupError: {variable} must be" in err


def test_workers_share_one_rotated_file(tmp_path):
    code = """
        rotation = {"max_bytes": 20_000, "backups": 99}
        configure("file", log_dir=sys.argv[1], format="json", **rotation)
        print(flush=True), input()
        for n in range(500):
            log.info("x" * 100, worker=os.getpid(), n=n)
            n % 10 or flush(30)
        flush(30)
    """
    workers = [start(code, tmp_path) for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert [worker.communicate(timeout=60)[1] for worker in workers] == [""] * 3
    files = list(tmp_path.glob("mcp.log*"))
    written = [
        (record["worker"], record["n"])
        for file in files
        for record in records(file.read_text())
    ]
    assert len(written) == len(set(written)) == 1500
    assert all(file.stat().st_size <= 20_000 for file in files)
    assert sum(file.stat().st_size < 19_000 for file in files) <= 1


@pytest.mark.parametrize("backups", [0, 2])
def test_old_files_are_removed(tmp_path, backups):
    code = """
        configure(log_dir=sys.argv[1], max_bytes=1, backups=int(sys.argv[2]))
        for n in range(6):
            log.info(n)
        flush(30)
    """
    run(code, tmp_path, backups)
    assert [file.read_text()[-2] for file in sorted(tmp_path.glob("mcp.log*"))] == list(
        "543"[: backups + 1]
    )


FLOOD = """
    configure(format="json")
    for n in range(400):
        log.info("x" * 50_000)
    print("done", flush=True)
"""


def test_unread_stderr_holds_up_neither_logging_nor_exit():
    with start(FLOOD) as child:
        assert child.wait(60) == 0
        assert child.stdout.read() == "done\n"


def test_dropped_records_are_counted_when_writing_resumes():
    with start(FLOOD + "    flush(60)") as child:
        assert child.stdout.readline() == "done\n"
        *kept, notice = records(child.stderr.read())
    assert notice["dropped"] == 400 - len(kept) > 0


def test_closed_stderr_is_survived():
    with start(FLOOD) as child:
        child.stderr.close()
        assert child.wait(60) == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_logs():
    err = run("""
        configure()
        log.info("before")
        if os.fork():
            os.wait()
        else:
            log.info("child")
    """)
    assert err.count("] before") == err.count("] child") == 1
