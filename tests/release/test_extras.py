"""A missing extra names itself, and each extra is enough for its features.

The child sees only the packages that such an installation would have.
"""

import json
import socket
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import arbormcp
from tests.release.rig import HERE
from tests.support import ROOT, call, serving_http, text_of

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
FEATURES = {
    "compat": ["compat"],
    "fast": ["uvicorn", "aiohttp"],
    "jsonschema": ["schema"],
    "langchain": ["langchain"],
    "metrics": ["metrics"],
    "oauth": ["oauth", "login"],
    "openapi": ["openapi"],
    "otel": ["telemetry"],
    "redis": ["store"],
    "routes": ["route"],
    "skills": ["skills"],
}


def needed(requirements, extras=()):
    """The distributions that an installer would bring for these requirements."""
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": one}) for one in ("", *extras)):
            continue
        found = metadata.distribution(requirement.name)
        yield found
        yield from needed(found.requires or (), requirement.extras)


def installation(folder, *requirements):
    """The environment in which `python -S` sees arbormcp, these, and nothing else."""
    (folder / "arbormcp").symlink_to(Path(arbormcp.__file__).parent)
    wanted = needed([*PROJECT["dependencies"], *requirements])
    for found in {one.name: one for one in wanted}.values():
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(found.locate_file(top))
    return {"PYTHONPATH": str(folder)}


def outcomes(env, features):
    with socket.socket() as unused:  # bound, so that nothing else can listen there
        unused.bind(("127.0.0.1", 0))
        port = str(unused.getsockname()[1])
        env = {**env, "UNUSED_PORT": port, "MCP_HTTP_CLIENT": "aiohttp"}
        if "aiohttp" not in features:
            del env["MCP_HTTP_CLIENT"]
        command = [sys.executable, "-S", HERE / "features.py", *features]
        return json.loads(subprocess.check_output(command, env=env))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return installation(tmp_path_factory.mktemp("bare"))


def test_every_extra_is_covered():
    assert FEATURES.keys() == EXTRAS.keys() - {"test"}


def test_a_missing_extra_names_itself(bare):
    extra_of = {one: extra for extra, names in FEATURES.items() for one in names}
    raised = outcomes(bare, list(extra_of))
    for feature, extra in extra_of.items():
        assert f"needs the '{extra}' extra" in str(raised[feature]), feature
        assert f"[{extra}]" in raised[feature], feature


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["check", "--compat", HERE / "server.py"], "compat"),
        (
            [
                "run",
                HERE / "server.py",
                "--transport=http",
                "--auth-disabled",
                "--host=127.0.0.1",
                "--http-server=uvicorn",
            ],
            "fast",
        ),
    ],
    ids=["compat", "uvicorn"],
)
def test_a_command_names_a_missing_extra_in_one_line(bare, arguments, extra):
    command = [sys.executable, "-S", "-m", "arbormcp", *arguments]
    done = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert done.returncode != 0
    [line] = done.stderr.splitlines()
    assert f"needs the '{extra}' extra" in line


@pytest.mark.parametrize("extra", FEATURES)
def test_an_extra_is_enough(tmp_path, extra):
    env = installation(tmp_path, *EXTRAS[extra])
    assert outcomes(env, FEATURES[extra]) == dict.fromkeys(FEATURES[extra])


def test_serving_and_calling_over_http_need_no_extra(bare):
    with serving_http("-S", HERE / "server.py", env=bare) as web:
        assert "well" in text_of(web.ask(call("end", {"how": "well"})).json())
        key = web.headers["Authorization"].split()[1]
        command = [sys.executable, "-S", "-m", "arbormcp", "list", web.url]
        listed = subprocess.check_output(command, env={**bare, "MCP_API_KEY": key})
    assert b"touch" in listed
