"""The approval page in a real browser, on stdio and under `Login`."""

import json
import shutil

import pytest

from tests.approval.rig import Desktop, Host, Person, link_in, text_in, under_login
from tests.auth.login.provider import running_provider
from tests.support import free_port

ORDER = "<img src=x onerror=alert(1)>" + "A" * 80 + "\nsecond line"
CALLS = [
    ("refund", {"order": ORDER}),
    ("refund", {"order": "B-2"}),
    ("book", {"hotel": "the Ritz"}),
]


@pytest.fixture
def desktop(tmp_path):
    return Desktop(tmp_path)


@pytest.fixture
def answer(node, desktop, tmp_path):
    """Answers the pages of `CALLS`, and checks the results that `collect` gives."""
    chromium = shutil.which("chromium")
    assert chromium, "This test needs chromium on PATH."

    def answer(urls, collect):
        seen = json.loads(node("approval_browser.mjs", chromium, tmp_path, *urls))
        assert "Refund this order?" in seen["question"]
        assert "<img src=x onerror=alert(1)>" in seen["question"]
        assert seen["tooWide"] == seen["dialogs"] == []
        assert seen["framedButtons"] == 0 and "Approved" not in seen["forged"]
        assert "- code:" in seen["refused"]
        headings = [seen[one].split()[0] for one in ("approved", "denied", "filled")]
        assert headings == ["Approved", "Denied", "Approved"]

        approved, denied, filled = (collect(name, **given) for name, given in CALLS)
        assert text_in(approved) == f"Refunded {ORDER}."
        assert text_in(denied) == "The user declined."
        assert filled["structuredContent"] == {
            "name": "Zoë",
            "code": "LON",
            "guests": 3,
            "day": "2027-03-01",
            "room": "single",
            "extras": ["cot"],
            "breakfast": True,
            "smoker": None,
            "tip": None,
            "remark": "None.",
        }
        assert desktop.done() == [["refund", ORDER, 5]]

    return answer


def test_on_stdio(desktop, answer):
    with Host(desktop, revision="2025-11-25", MCP_TASK_WAIT=0.1) as host:
        urls = []
        for name, arguments in CALLS:
            host.call(name, **arguments)
            urls.append(desktop.next_page())
        answer(urls, host.collect)


def test_under_login(desktop, answer):
    port = free_port()
    with (
        running_provider() as provider,
        under_login(desktop, provider, [port]),
        Person("ada", f"http://127.0.0.1:{port}", provider) as ada,
    ):
        answer([link_in(ada.call(name, **given)) for name, given in CALLS], ada.collect)
