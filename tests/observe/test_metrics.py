"""`/metrics`, as prometheus_client's parser and a real Prometheus read it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from arbormcp import HTTPConfig, Remote, Server, StartupError
from tests.observe.rig import ADA, PROMETHEUS_KEY, SERVER
from tests.support import (
    MODERN,
    ROOT,
    call,
    events,
    free_port,
    request,
    serving_http,
    text_of,
    wait_until,
)
from tests.support.fleet import HOSTS, TASKS, posix_only

ONCE = {"Connection": "close"}  # So that the next request may reach another worker.


def series_in(text, metric):
    """By the values of its labels, in the order of their names."""
    return {
        tuple(value for _, value in sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == metric
    }


def scrape(web, metric):
    return series_in(web.get("/metrics", headers=ONCE).raise_for_status().text, metric)


@pytest.mark.parametrize("host", HOSTS)
def test_calls_are_counted_and_made_up_names_make_no_series(host):
    with serving_http(SERVER, env={"MCP_METRICS": "true", **HOSTS[host]}) as web:
        for number in range(1, 4):
            web.ask(call("add", {"a": number}))
            web.ask(call(f"tool{number}"))
            web.ask(request(f"method/{number}"))
            web.ask(request("resources/read", {"uri": f"order://{number}"}))
            web.ask(request("resources/read", {"uri": f"none://{number}"}))
            web.ask(request(f"method/{number}"), {"Authorization": ""})
            web.ask(call(f"tool{number}"), {"Authorization": ""})
            web.get(f"/orders/{number}")
            web.get(f"/path{number}")
        web.ask(call("wipe"), ADA)
        assert scrape(web, "mcp_calls_total") == {
            ("tools/call", "add", "ok"): 3,
            ("tools/call", "wipe", "denied"): 1,
            ("tools/call", "_OTHER", "unknown"): 3,
            ("tools/call", "", "unauthenticated"): 3,
            ("_OTHER", "", "unknown"): 3,
            ("resources/read", "order://{number}", "ok"): 3,
            ("resources/read", "_OTHER", "unknown"): 3,
            ("route", "GET /orders/{number}", "ok"): 3,
            ("http", "", "unauthenticated"): 3,
            ("http", "", "unknown"): 3,
        }
        assert scrape(web, "mcp_call_duration_seconds_count")["tools/call", "add"] == 3
        assert (
            0 < scrape(web, "mcp_call_duration_seconds_sum")["tools/call", "add"] < 30
        )


def test_gauges_follow_calls_and_tasks():
    with serving_http(SERVER, env={"MCP_METRICS": "true"}) as web:
        web.ask(call("export", {"forever": True}, capabilities=TASKS))
        with web.streamed(call("endless", meta={"progressToken": 1})) as response:
            progress = events(response)
            next(progress)
            assert scrape(web, "mcp_calls_in_flight") == {(): 1}
            assert scrape(web, "mcp_tasks_running") == {(): 1}
        wait_until(lambda: scrape(web, "mcp_calls_in_flight") == {(): 0})
        web.ask(call("export", capabilities=TASKS))
        wait_until(lambda: len(scrape(web, "mcp_calls_total")) == 2)
        assert scrape(web, "mcp_calls_total")["tools/call", "export", "ok"] == 1


def test_it_takes_credentials_with_the_scope_and_any_host():
    env = {"MCP_METRICS": "true", "MCP_ALLOWED_HOSTS": "mcp.example.com"}
    with serving_http(SERVER, env=env) as web:
        for key, status in {"wrong": 401, PROMETHEUS_KEY: 200}.items():
            headers = {"Authorization": f"Bearer {key}"}
            assert web.get("/metrics", headers=headers).status_code == status
        assert web.get("/metrics", headers=ADA).status_code == 403
    with serving_http(SERVER) as web:
        assert web.get("/metrics").status_code == 404


@contextmanager
def metrics_on():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MCP_METRICS", "true")
        yield


def open_client(app):
    transport = httpx.ASGITransport(app)
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


@pytest.mark.anyio
async def test_without_authentication_a_web_page_cannot_read_it():
    with metrics_on():
        app = Server("shop").http_app(HTTPConfig(auth_disabled=True))
        async with app.lifespan(), open_client(app) as web:
            assert (await web.get("/metrics")).status_code == 200
            rebound = await web.get("/metrics", headers={"Host": "elsewhere.example"})
            assert rebound.status_code == 403


@pytest.mark.anyio
async def test_a_route_on_its_path_stops_the_start():
    server = Server("shop")
    server.route("/metrics")(lambda: "mine")
    with metrics_on(), pytest.raises(StartupError, match="MCP_METRICS"):
        async with server.running():
            pass


@pytest.mark.anyio
async def test_each_mounted_server_is_up_or_down():
    server = Server("front")
    server.mount(Remote([sys.executable, str(SERVER)], required=True), "shop")
    server.mount(Remote([sys.executable, "-c", "raise SystemExit(1)"]), "broken")
    with metrics_on():
        app = server.http_app(HTTPConfig(auth_disabled=True))
        async with app.lifespan(), open_client(app) as web:
            text = (await web.get("/metrics")).text
    assert series_in(text, "mcp_server_up") == {("shop",): 1, ("broken",): 0}


@contextmanager
def running_prometheus(folder, target):
    """Gives a function from a query to its values, by the label `outcome`."""
    program = shutil.which("prometheus") or shutil.which(
        ROOT / ".tools/prometheus/bin/prometheus"
    )
    if program is None:
        assert not os.environ.get("CI"), "CI must have Prometheus"
        pytest.skip("Prometheus is not installed")
    job = {
        "job_name": "shop",
        "scrape_interval": "500ms",
        "authorization": {"credentials": PROMETHEUS_KEY},
        "static_configs": [{"targets": [target]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"

    def query(text):
        with suppress(httpx.HTTPError):
            answer = api.get("/api/v1/query", params={"query": text}).raise_for_status()
            return {
                one["metric"].get("outcome"): float(one["value"][1])
                for one in answer.json()["data"]["result"]
            }

    with (
        (folder / "prometheus.log").open("w") as log,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as api,
        subprocess.Popen(
            [program, f"--web.listen-address={address}"], cwd=folder, stderr=log
        ) as process,
    ):
        try:
            yield query
        finally:
            process.kill()


@posix_only
def test_prometheus_gets_the_sum_of_two_workers_and_of_a_killed_one(tmp_path):
    env = {
        "MCP_METRICS": "on",
        "MCP_WORKERS": 2,
        "UPSTREAM": MODERN,
        "TMPDIR": tmp_path,
    }
    served = Counter()

    def until_served_by(workers):
        """Each worker has a child of its own, whose pid tells them apart."""

        def ask():
            served[int(text_of(web.ask(call("up_pid"), ONCE).json()))] += 1
            return len(served) == workers and served.total() >= 20 * workers

        wait_until(ask, f"{workers} workers")

    def agrees():
        counts = query('mcp_calls_total{name="up_pid"}')
        timed = query('mcp_call_duration_seconds_count{name="up_pid"}')
        return (counts, timed) == ({"ok": served.total()}, {None: served.total()})

    with (
        serving_http(SERVER, env=env) as web,
        running_prometheus(tmp_path, f"127.0.0.1:{web.port}") as query,
    ):
        until_served_by(2)
        wait_until(agrees, "the true count")
        assert query('mcp_server_up{server="up"}') == {None: 1}

        parent = psutil.Process(web.child.process.pid)
        with web.streamed(call("up_endless", meta={"progressToken": 1})) as response:
            progress = events(response)
            next(progress)
            wait_until(lambda: query("mcp_calls_in_flight") == {None: 1})
            for worker in parent.children():  # One of them has the open call.
                worker.send_signal(signal.SIGKILL)
            wait_until(lambda: web.child.stderr.count("replacing it") == 2)
        until_served_by(4)
        wait_until(agrees, "the count to include the killed workers'")
        wait_until(lambda: query("mcp_calls_in_flight") == {None: 0})

        web.child.process.terminate()
        assert web.child.wait() == 0
    assert not list(tmp_path.glob("arbormcp-metrics-*"))
