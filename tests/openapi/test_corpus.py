"""Real documents: they load whole, hosts take them, and their requests are valid."""

import json
import os
import re

import pytest

from tests.openapi import corpus, validation
from tests.support.commands import arbormcp

pytestmark = pytest.mark.skipif(
    not os.environ.get("ARBORMCP_NODE_TESTS"), reason="set ARBORMCP_NODE_TESTS=1"
)

OPERATIONS = {
    "adyen.json": 25,
    "box.json": 260,
    "circular.json": 3,
    "digitalocean.json": 290,
    "discourse.json": 84,
    "github.json": 1234,
    "jira.json": 499,
    "kubernetes.json": 845,
    "microsoft-graph.json": 11422,
    "parameter-styles.json": 25,
    "petstore-swagger2.json": 20,
    "readme.json": 54,
    "slack.json": 174,
    "stripe.json": 452,
    "train-travel.yaml": 7,
}
# These are about the size of the API and of its own texts, not about a schema.
ADVICE = re.compile(r"Windsurf takes at most|Cursor needs the names|Claude Code cuts")


@pytest.fixture(scope="module", autouse=True)
def documents():
    corpus.fetch()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("name", corpus.NAMES)
def test_every_operation_is_a_tool_that_hosts_take(api, name):
    done = arbormcp("check", corpus.FOLDER / name, "--base-url", api.url, timeout=110)
    assert done.returncode == 0, done.stderr
    assert f": {OPERATIONS[name]} tools" in done.stdout.replace(",", "")
    assert [line for line in done.stderr.splitlines() if not ADVICE.search(line)] == []


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["github.json", "stripe.json"])
async def test_the_listing_is_under_two_megabytes(api, name):
    async with api.client(corpus.FOLDER / name) as client:
        pages = [await client.request("tools/list")]
        while "nextCursor" in pages[-1]:
            cursor = {"cursor": pages[-1]["nextCursor"]}
            pages.append(await client.request("tools/list", cursor))
    assert len(json.dumps(pages, separators=",:", ensure_ascii=False)) < 2_000_000


# Where openapi-core rejects a request that follows the document's plain meaning.
DISPUTED = {
    "adyen.json": None,
    "circular.json": None,
    "kubernetes.json": None,
    "slack.json": None,
    "train-travel.yaml": None,
    # It ignores `nullable` beside `oneOf`, and takes no readOnly type for a path's id.
    "github.json": r"None is not valid under any|^\$: Tried to write read-only",
    # The document uses `nullable`, which 3.1 no longer has.
    "readme.json": r"None is not of type",
    # It has no reader for the label style, nor for styles in a multipart body.
    "parameter-styles.json": (
        r"^Missing required path parameter.* /anything/path/label/"
        r"|(error: \('|: b'.*' is not of type).* /anything/form-data/"
    ),
}


@pytest.mark.anyio
@pytest.mark.parametrize("name", DISPUTED)
async def test_an_independent_validator_accepts_the_requests(api, name):
    counts, invalid = await validation.survey(api, validation.read(name), sample=250)
    assert counts["valid"] > 0.7 * counts.total()
    for faults, target, _ in invalid.values():
        for fault in faults:
            assert DISPUTED[name], fault
            assert re.search(DISPUTED[name], f"{fault} {target}"), fault
