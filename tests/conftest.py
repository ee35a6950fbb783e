import gc
import os
import secrets
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from arbormcp._core.call.in_flight import InFlight
from arbormcp._log import redaction
from tests.support.fleet import Redis

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# So that no server which a test starts opens its approval page in a real window.
os.environ["BROWSER"] = "none"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    """The backend of a child process."""
    return request.param


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Keeps the collector from walking all that pytest and earlier modules hold.

    That stops the process for half a second or more, in the middle of any test, and
    so runs out a time-out that the test expects to beat.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture
def hold_time_outs(monkeypatch):
    """`hold_time_outs(until=condition)`: no call times out while that is false.

    For a handler that must get somewhere first. Use it before the server starts.
    """
    check = InFlight._check_deadlines

    def hold(until):
        def held(self, calls, now):
            return check(self, calls, now) if until() else now + 0.01

        monkeypatch.setattr(InFlight, "_check_deadlines", held)

    return hold


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    """Other tests' keys and tokens stay registered in the process."""
    monkeypatch.setattr(redaction, "known", redaction.Secrets())


@pytest.fixture(autouse=True)
def clean_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("MCP_") or name == "PORT":
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True, scope="session")
def shared_state_folder(tmp_path_factory):
    """For the fixtures of a module or the session, which start before a test's own."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "XDG_STATE_HOME", "LOCALAPPDATA":
            patch.setenv(name, str(tmp_path_factory.getbasetemp() / "state"))
        yield


@pytest.fixture(autouse=True)
def own_state_folder(monkeypatch, tmp_path_factory):
    """A server with `once=` or `durable=` and no store keeps its calls there."""
    folder = tmp_path_factory.getbasetemp() / "state" / secrets.token_hex(8)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))


@pytest.fixture
def redis(tmp_path):
    server = Redis(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The files of a self-signed certificate for localhost, and of its key."""
    files = [tmp_path_factory.mktemp("tls") / name for name in ("cert.pem", "key.pem")]
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost "
        "-addext subjectAltName=DNS:localhost"
    )
    subprocess.run(
        [*command.split(), "-out", files[0], "-keyout", files[1]],
        check=True,
        capture_output=True,
    )
    return files


@pytest.fixture
def issuer():
    # Imported here: the runs on other versions have no PyJWT.
    from tests.support.issuer import running_issuer

    with running_issuer() as issuer:
        yield issuer
