import pytest

from arbormcp._log import redaction


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    """Other tests' keys and tokens stay registered in the process."""
    monkeypatch.setattr(redaction, "known", redaction.Secrets())
