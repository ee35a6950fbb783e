import pytest

from tests.observe.rig import Tail


@pytest.fixture
def audit(tmp_path):
    return Tail(tmp_path / "audit.jsonl")
