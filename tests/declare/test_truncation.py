"""Results over `max_tokens`: what is kept, what the note says, what is refused."""

import copy
import json
import random
import re
import sys
from decimal import Decimal
from typing import Any

import msgspec
import pytest
from jsonschema import Draft202012Validator

from arbormcp import Server, ToolError
from arbormcp._declare.truncation import fit
from arbormcp.content import ToolResult
from arbormcp.pagination import Page, paginate
from arbormcp.testing import Client
from tests.support.declaring import as_tool, giving

ROWS = [{"id": n, "name": f"é{n}"} for n in range(1000)]
LINES = "".join(f"línea {n}\n" for n in range(1000))


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def text(words):
    return {"type": "text", "text": words}


def structured(value):
    return {"content": [text(compact(value))], "structuredContent": value}


def as_sent(result):
    return json.loads(msgspec.json.encode(result))


def cut(result, schema=None, tokens=100):
    """The texts and the structured content, once they are seen to fit."""
    before = copy.deepcopy(result)
    fitted = as_sent(fit(result, schema, tokens))
    assert result == before
    assert as_sent(fit(compact(result).encode(), schema, tokens)) == fitted
    texts = [block["text"] for block in fitted["content"] if "text" in block]
    value = fitted.get("structuredContent")
    assert len("".join(texts).encode()) <= 4 * tokens
    assert len(compact(value).encode()) <= 4 * tokens
    if schema:
        Draft202012Validator(schema).validate(value)
    return texts, value


def test_what_fits_is_untouched_and_pictures_do_not_count():
    picture = {"type": "image", "data": "A" * 9000, "mimeType": "image/png"}
    for result in (structured(["a" * 396]), {"content": [picture, text("a" * 400)]}):
        assert fit(result, None, 100) is result


def test_text_is_cut_at_a_line():
    (kept, notice), _ = cut({"content": [text(LINES)]})
    assert LINES.startswith(kept) and kept.endswith("\n") and len(kept) > 250
    assert f"{1000 - len(kept.splitlines())} of 1000 lines" in notice


@pytest.mark.parametrize(
    "result",
    [
        structured(ROWS),
        structured(ROWS) | {"structuredContent": {"result": ROWS}},
        {"content": [text(json.dumps(ROWS, indent=2))]},
    ],
)
def test_a_list_is_cut_at_an_item_in_every_revision(result):
    (kept, notice), value = cut(result)
    rows = json.loads(kept)
    assert len(rows) > 10 and rows == ROWS[: len(rows)]
    assert value in (rows, {"result": rows}, None)
    assert f"{1000 - len(rows)} of 1000 items" in notice


def test_long_parts_share_the_room_and_short_ones_stay():
    page = {"rows": ROWS, "log": LINES, "at": [1, 2], "id": "x" * 300}
    (_, notice), value = cut(structured(page), tokens=250)
    assert (value["at"], value["id"]) == ([1, 2], "x" * 300)
    assert len(value["rows"]) > 5 and value["log"].count("\n") > 5
    assert "items of rows" in notice and "lines of log" in notice


def test_one_large_item_is_cut_inside():
    (_, notice), value = cut(structured([{"body": LINES}, {"body": LINES}]))
    assert LINES.startswith(value[0]["body"])
    assert "1 of 2 items" in notice and "lines of [0].body" in notice


def test_a_summary_beside_structured_content_stays():
    result = {"content": [text("Found.")], "structuredContent": {"rows": ROWS}}
    (summary, notice), value = cut(result)
    assert summary == "Found." and value["rows"] and "items of rows" in notice


def test_later_blocks_are_dropped_and_counted():
    texts, _ = cut({"content": [text("a" * 100)] * 9})
    assert len(texts) == 4 and "6 of 9 content blocks" in texts[-1]


@pytest.mark.parametrize("has_jsonschema", [True, False])
def test_what_the_schema_needs_is_kept(has_jsonschema, monkeypatch):
    if not has_jsonschema:
        monkeypatch.setitem(sys.modules, "jsonschema_rs", None)
    fixed = {"type": "array", "minItems": 12}
    schema = {"type": "object", "properties": {"a": fixed, "b": {"type": "array"}}}
    _, value = cut(structured({"a": ROWS[:12], "b": ROWS}), schema)
    assert value["a"] == ROWS[:12]
    with pytest.raises(ToolError, match="Ask for less"):
        fit(structured({"a": ROWS}), schema | {"properties": {"a": fixed}}, 40)


@pytest.mark.parametrize(
    "result",
    [
        {"content": [text("a" * 4000)]},
        structured({"blob": "a" * 4000}),
        structured({str(n): n for n in range(1000)}),
    ],
)
def test_what_cannot_be_cut_is_an_error(result):
    with pytest.raises(ToolError, match=r"about \d+ tokens.* 100, .*Ask for less"):
        fit(result, None, 100)


def test_any_value_ends_within_the_budget_or_in_an_error():
    rng = random.Random(3)

    def value(depth):
        kind = rng.randrange(4 if depth else 2)
        if kind < 2:
            return rng.choice([1, None, 'é"\n' * rng.randrange(60)])
        parts = [value(depth - 1) for _ in range(rng.randrange(8))]
        return parts if kind == 2 else {f"k{n}": one for n, one in enumerate(parts)}

    cuts = 0
    for _ in range(150):
        result = structured([value(3), value(3)])
        try:
            if fit(result, None, 150) is not result:
                (kept, _), fitted = cut(result, tokens=150)
                assert json.loads(kept) == fitted
                cuts += 1
        except ToolError:
            pass
    assert cuts > 50


def marks(result):
    return result["_meta"]["arbormcp/truncated"]


def test_a_cut_is_marked_for_programs():
    value = ToolResult(None, {"rows": ROWS}, meta={"own": 1})
    _, result = as_tool(giving(Any, value), max_tokens=100)
    omitted = 1000 - len(result["structuredContent"]["rows"])
    entry = {"path": ["rows"], "omitted": omitted, "total": 1000, "unit": "items"}
    assert marks(result) == [entry] and result["_meta"]["own"] == 1


def test_a_long_error_keeps_both_ends_and_is_marked():
    words = "cause " + "x" * 9000 + " remedy"

    def fails():
        raise ToolError(words)

    for function in (fails, giving(Any, ToolResult(words, is_error=True))):
        _, result = as_tool(function, max_tokens=100)
        said = result["content"][0]["text"]
        assert (
            result["isError"] and said.startswith("cause") and said.endswith("remedy")
        )
        assert [(one["unit"], one["total"]) for one in marks(result)] == [
            ("bytes", len(words))
        ]


def test_what_is_kept_keeps_its_digits():
    digits = "0.12345678901234567890123"
    rows = giving(list[float], [Decimal(digits)] * 500)
    _, result = as_tool(rows, max_tokens=100)
    assert result["content"][0]["text"].startswith(f"[{digits},")


@pytest.mark.anyio
@pytest.mark.parametrize("form", ["page", "nested", "text"])
async def test_a_page_is_never_cut_and_the_advice_gives_every_row(form):
    rows = [f"{n}\n" + "x" * (150 + n % 50) for n in range(300)]
    server = Server("s", max_tokens=2000)

    @server.tool
    def table(page: int, per_page: int) -> Page[str] | Any:
        found = paginate(rows, page, per_page)
        indented = msgspec.json.format(msgspec.json.encode(found)).decode()
        return {"page": found, "nested": {"found": found}, "text": indented}[form]

    async with Client(server) as client:
        refused = await client.call_tool("table", {"page": 2, "per_page": 100})
        assert refused.is_error
        advice = re.search(r"per_page=(\d+), starting from page=(\d+)", refused.text)
        per_page, first = map(int, advice.groups())
        assert per_page > 30
        seen = []
        for page in range(first, 300 // per_page + 2):
            result = await client.call_tool(
                "table", {"page": page, "per_page": per_page}
            )
            said = json.loads(result.text)
            seen += said.get("found", said)["items"]
    assert seen[-200:] == rows[100:] and len(seen) < 200 + per_page


def test_a_page_of_one_huge_item_is_refused():
    _, result = as_tool(giving(Page[str], paginate([LINES])), max_tokens=100)
    assert result["isError"] and "Even one" in result["content"][0]["text"]


def test_the_lists_in_a_dict_of_records_are_cut():
    rows = {f"k{n}": {"tags": list(range(200))} for n in range(20)}
    _, value = cut(structured(rows), tokens=250)
    assert value.keys() == rows.keys()
