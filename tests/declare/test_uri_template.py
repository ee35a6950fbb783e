import re
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arbormcp._declare.uri_template import UriTemplate
from arbormcp._wire.errors import DefinitionError


@pytest.mark.parametrize(
    ("template", "uri", "values"),
    [
        ("x://{id}", "x://a%20b%2Fc+d", {"id": "a b/c+d"}),
        ("x://{id}", "x://a..b", {"id": "a..b"}),
        ("x://é/{id}", "x://%C3%A9/é 1", {"id": "é 1"}),
        ("x://{name}.{ext}", "x://a.tar.gz", {"name": "a.tar", "ext": "gz"}),
        ("x://{+path}/{name}", "x://a/b/c", {"path": "a/b", "name": "c"}),
        ("x://{path*}/raw", "x://a/raw/b/raw", {"path": "a/raw/b"}),
        ("file://{+path}", "file:///srv/a", {"path": "/srv/a"}),
        ("x://h{+path}", "x://h/a", {"path": "/a"}),
        (
            "x://h{/a,b}{.ext}{#part}",
            "x://h/1/2.md#top",
            {"a": "1", "b": "2", "ext": "md", "part": "top"},
        ),
        ("x://h{;a}/{b,c}", "x://h;a=1/2,3", {"a": "1", "b": "2", "c": "3"}),
        ("x://{+p}{?a,b}", "x://p/q?b=%26&other=1&a=", {"p": "p/q", "a": "", "b": "&"}),
        ("x://h{?a}{&b}", "x://h", {}),
        ("x://h?k=1&q={q}{&n}", "x://h?k=1&q=a&n=2", {"q": "a", "n": "2"}),
    ],
)
def test_matches(template, uri, values):
    assert UriTemplate(template).match(uri) == values


@pytest.mark.parametrize(
    ("template", "value"),
    [
        *(
            ("x://{v}", value)
            for value in (
                "",
                "a/b",
                "a?b",
                "%2Fetc",
                "%5Cetc",
                "C:%5Cetc",
                "%ff",
                "\ud800",
            )
        ),
        *(
            (template, value)
            for template in ("x://{v}", "x://{+v}")
            for value in ("..", "%2e%2E", "a%00", "a\0")
        ),
        *(
            ("x://{+v}", value)
            for value in (
                "a/../b",
                "a\\..\\b",
                "a%2f..",
                "%252e%252e/a",
                "/etc",
                "%2Fetc",
            )
        ),
        ("file:///{+v}", "/etc"),
        ("file://{+v}", "%2Fetc"),
    ],
    ids=ascii,
)
def test_values_that_do_not_match(template, value):
    assert UriTemplate(template).match(template.partition("{")[0] + value) is None


def test_query_variables():
    template = UriTemplate("x://{id}{?a,b}")
    assert (template.names, template.optional) == (("id", "a", "b"), {"a", "b"})
    assert template.match("x://1?a=../b") is None
    assert template.match("x://1?a=1&a=2") is None


@pytest.mark.parametrize(
    "text",
    [
        "x://{",
        "x://}",
        "x://{}",
        "x://{a}{b}",
        "x://{a}/{a}",
        "x://{a:3}",
        "x://{?a}/b",
    ],
)
def test_bad_templates(text):
    with pytest.raises(DefinitionError, match=re.escape(text)):
        UriTemplate(text)


def test_a_uri_that_would_make_a_regex_backtrack():
    template = UriTemplate("x://{a}-{b}-{c}-{+d}-{e}!")
    assert template.match("x://" + "-" * 60_000) is None
    assert template.match("x://" + "-" * 60_000 + "!")["e"] == "-"


@given(st.text("a/-", max_size=12))
def test_it_agrees_with_a_greedy_regex(tail):
    expected = re.fullmatch(r"x:(?P<a>[^/]+)-(?P<b>.+)/(?P<c>[^/]+)", "x:" + tail)
    assert UriTemplate("x:{a}-{+b}/{c}").match("x:" + tail) == (
        expected and expected.groupdict()
    )


@pytest.mark.parametrize(
    "text", ["x:{a}/{b}.-", "x:{+a}/-{b}", "x:{a}-{b}", "x:{a}{?b}"]
)
@given(st.text("a./-", max_size=8))
def test_plain_letters_match_as_escaped_ones_do(text, tail):
    template = UriTemplate(text)
    plain = template.match("x:" + tail)
    escaped = template.match("x:" + tail.replace("a", "é"))
    assert plain == (escaped and {k: v.replace("é", "a") for k, v in escaped.items()})


@given(st.text(st.characters(codec="utf-8", exclude_characters=".\0%"), min_size=1))
def test_expansion_is_undone(value):
    encoded = quote("a0" + value, safe="")
    assert UriTemplate("x://{v}{?q}").match(f"x://{encoded}?q={encoded}") == {
        "v": "a0" + value,
        "q": "a0" + value,
    }
