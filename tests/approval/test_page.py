"""What the page shows, and what it makes of the user's input."""

import pytest

from tests.approval.rig import BOOKING, Desktop, Host, text_in, visible


@pytest.fixture(scope="module")
def desktop(tmp_path_factory):
    return Desktop(tmp_path_factory.mktemp("desktop"))


@pytest.fixture(scope="module")
def host(desktop):
    # This revision has no multiple choices, and the page has them all the same.
    with Host(desktop, revision="2025-06-18") as host:
        yield host


def test_a_form_gives_typed_values(host, desktop, browser):
    host.begin("book", hotel="Ritz")
    url = desktop.next_page()
    shown = visible(browser.get(url))
    for part in "Book a room at Ritz?", 'hotel"Ritz"', "Your name", "your passport":
        assert part in shown
    typed = {"name": "Zoë 李", "guests": "02", "tip": ".5", "smoker": "false"}
    chosen = {"room": "single", "extras": ["cot", "dinner"], "remark": ""}
    browser.press("approve", url, BOOKING | typed | chosen)
    assert host.result()["structuredContent"] == {
        "name": "Zoë 李",
        "code": "LON",
        "guests": 2,
        "day": "2027-03-01",
        "room": "single",
        "extras": ["cot", "dinner"],
        "breakfast": False,  # It was unticked, which a browser does not send.
        "smoker": False,
        "tip": 0.5,
        "remark": "",
    }


def test_an_unfit_answer_is_shown_again_with_its_fault(host, desktop, browser):
    host.begin("book", hotel="Ritz")
    url = desktop.next_page()
    wrong = {"code": "london", "guests": "1.5", "day": "", "tip": "nan", "room": "x"}
    for name, value in wrong.items():
        page = browser.press("approve", url, BOOKING | {name: value, "name": '"Ada"'})
        assert page.status_code == 400 and f"- {name}:" in visible(page)
        assert 'value="&quot;Ada&quot;"' in page.text
    browser.press("approve", url, BOOKING)
    booking = host.result()["structuredContent"]
    assert (booking["smoker"], booking["tip"], booking["extras"]) == (None, None, [])


def test_a_form_can_be_denied_unfilled(host, desktop, browser):
    host.begin("book", hotel="Ritz")
    browser.press("deny", desktop.next_page())
    assert host.result()["structuredContent"] == {"declined": True}


def test_a_hand_written_form(host, desktop, browser):
    fields = {
        "size": {"type": "string", "enum": ["s", "l"], "enumNames": ["Small", "Large"]},
        "floor": {"type": "integer", "oneOf": [{"const": 0, "title": "Ground"}]},
        "tags": {"type": "array", "items": {"anyOf": [{"const": "a", "title": "Ant"}]}},
        "text": {"type": "string", "default": "one\ntwo"},
        "decision": {"type": "string"},
    }
    host.begin("ask", form={"type": "object", "properties": fields})
    url = desktop.next_page()
    page = browser.get(url).text
    for part in '"l">Large<', '"0">Ground<', '"a">Ant<', "\none\ntwo</textarea>":
        assert part in page
    sent = {"size": "l", "floor": "0", "text": "a\r\nb", "decision": "deny"}
    browser.press("approve", url, sent)
    expected = sent | {"floor": 0, "text": "a\nb"}
    assert host.result()["structuredContent"] == expected


def test_a_callers_text_stays_text(host, desktop, browser):
    markup = '"><script>alert(1)</script>{x}'
    field = {"type": "string", "title": markup, "description": markup}
    fields = {markup: field | {"default": markup}, "b": field | {"enum": [markup]}}
    for name, arguments in [
        ("refund", {"order": markup + "\u202e"}),
        ("erase", {"name": markup + "\u202e"}),
        ("ask", {"form": {"type": "object", "properties": fields}}),
    ]:
        host.begin(name, **arguments)
        url = desktop.next_page()
        page = browser.get(url)
        assert "<script" not in page.text and "\u202e" not in page.text
        assert "<script>alert(1)</script>{x}" in visible(page)
        browser.press("deny", url)
        host.result()


def test_long_arguments_are_shown_whole_or_refused(host, desktop, browser):
    host.begin("erase", name="line\n" * 5000 + "the end")
    url = desktop.next_page()
    assert "line\\n\n" * 5000 + 'the end"' in visible(browser.get(url))
    browser.press("deny", url)
    host.result()
    assert "too long to show" in text_in(host.call("erase", name="x" * 100_001))


def test_approving_a_url_leads_there(host, desktop, browser):
    host.begin("connect", url="https://bank.example\\@other.example/é?a=%20&b")
    url = desktop.next_page()
    assert "takes you to other.example." in visible(browser.get(url))
    onward = browser.press("approve", url)
    leads_to = "https://bank.example%5C@other.example/%C3%A9?a=%20&b"
    assert (onward.status_code, onward.headers["location"]) == (303, leads_to)
    assert onward.headers["referrer-policy"] == "same-origin"
    assert text_in(host.result()) == "Opened."


@pytest.mark.parametrize("url", ["javascript:alert(1)", "file:///etc", "http://["])
def test_a_url_that_is_no_web_page_is_refused(host, url):
    assert "no web page" in text_in(host.call("connect", url=url))
