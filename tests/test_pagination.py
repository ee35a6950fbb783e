import jsonschema
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arbormcp import Server
from arbormcp.pagination import (
    Page,
    PageInfo,
    PageParams,
    normalize,
    page_info,
    paginate,
)
from arbormcp.testing import Client


def test_per_page_is_capped():
    params = normalize(page=3, per_page=200)
    assert (params.per_page, params.offset) == (100, 200)
    assert page_info(500, params) == PageInfo(
        total_count=500, page=3, per_page=100, total_pages=5
    )
    assert paginate(range(500), page=3, per_page=200).items == list(range(200, 300))


@pytest.mark.parametrize("value", [None, 0, -5])
def test_unusable_values_take_the_defaults(value):
    assert normalize(value, value) == PageParams(1, 20)
    assert normalize(
        value, value, default_page=2, default_per_page=50, max_per_page=30
    ) == PageParams(2, 30)


def test_nothing_to_show():
    assert paginate([]).info == PageInfo(0, 1, 20, 0)
    assert paginate([1], page=10**30).items == []


def test_bad_limits():
    with pytest.raises(ValueError, match="max_per_page"):
        normalize(max_per_page=0)
    with pytest.raises(ValueError, match="total_count"):
        page_info(-1, normalize())


@given(st.lists(st.integers()), st.integers(-1, 8))
def test_pages_partition_the_list(items, size):
    count = paginate(items, per_page=size).info.total_pages
    pages = [paginate(items, number + 1, size).items for number in range(count)]
    assert all(pages) and [item for page in pages for item in page] == items


class Item(msgspec.Struct):
    name: str


@pytest.mark.anyio
async def test_a_page_is_a_tool_result_with_a_schema():
    server = Server("shop", "1.0.0")

    @server.tool
    def stock(page: int) -> Page[Item]:
        return paginate([Item("a"), Item("b"), Item("c")], page, per_page=2)

    async with Client(server) as client:
        (tool,) = await client.list_tools()
        result = (await client.call_tool("stock", {"page": 2})).structured_content
    info = {"total_count": 3, "page": 2, "per_page": 2, "total_pages": 2}
    assert result == {"items": [{"name": "c"}], "info": info}
    validator = jsonschema.Draft202012Validator(tool.output_schema)
    assert validator.is_valid(result) and not validator.is_valid(
        result | {"items": [{"name": 1}]}
    )
