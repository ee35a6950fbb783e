import pytest

from tests.sources.shop import SOURCES


@pytest.fixture
def refunds(tmp_path, monkeypatch):
    """Gives a function that lists the refunds which have been made."""
    ledger = tmp_path / "ledger"
    ledger.touch()
    monkeypatch.setenv("SHOP_LEDGER", str(ledger))
    return lambda: ledger.read_text().splitlines()


@pytest.fixture(params=SOURCES)
def shop(request, refunds):
    """Builds a server with the tools `find` and `refund`, from each source."""
    return lambda scopes=(): SOURCES[request.param](scopes)
