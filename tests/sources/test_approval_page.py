"""The approval page guards the tools of every source. It needs a server on stdio."""

import pytest

from tests.approval.rig import Browser, Desktop, Host, is_handed_over, text_in, visible
from tests.sources.shop import SOURCES
from tests.support import ROOT

REFUND = {"order": "A-17", "amount": 5}


@pytest.mark.parametrize("source", SOURCES)
def test_a_write_runs_once_after_a_yes_on_the_page(source, refunds, tmp_path):
    desktop, script = Desktop(tmp_path), tmp_path / "server.py"
    script.write_text(
        f"from tests.sources.shop import SOURCES\nSOURCES[{source!r}](()).run()"
    )
    settings = {"MCP_CONFIRM": "destructive", "MCP_TASK_WAIT": 0.1, "PYTHONPATH": ROOT}
    with Host(desktop, script, **settings) as host, Browser() as browser:
        for button, said in ("deny", "declined"), ("approve", "Refunded A-17."):
            assert is_handed_over(host.call("refund", **REFUND))
            url = desktop.next_page()
            assert 'order"A-17"' in visible(browser.get(url))
            assert refunds() == []
            browser.press(button, url)
            assert said in text_in(host.collect("refund", **REFUND))
    assert refunds() == ["A-17 5"]
