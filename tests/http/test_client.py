import base64
import gc
import gzip
import logging
import pickle
import socket
import ssl
from datetime import date, datetime
from enum import Enum
from ipaddress import ip_address

import anyio
import msgspec
import pydantic
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
)
from opentelemetry import trace

from arbormcp._wire.errors import ToolError
from arbormcp.http import Client, UpstreamError
from arbormcp.logging import redact
from arbormcp.retry import Backoff
from tests.support.scripted_http import (
    Upstream,
    answer,
    cut_short,
    drop,
    flood,
    stall,
    trickle,
)

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]

QUICK = Backoff(initial_delay=0)


@pytest.fixture
def anyio_backend(engine):
    return engine


class Item(msgspec.Struct):
    id: int
    due: date | None = None


class Model(pydantic.BaseModel):
    id: int


@pytest.fixture
async def api(upstream):
    async with Client(
        f"{upstream.url}/v1/", headers={"X-Api-Key": "open-sesame\n"}, retries=QUICK
    ) as client:
        yield client
    gc.collect(0)  # so that a socket or generator left open warns inside its own test


async def failure(call):
    with pytest.raises(UpstreamError) as caught:
        await call
    return caught.value


async def everything(items):
    return [item async for item in items]


async def test_verbs_bodies_and_headers(api, upstream):
    assert await api.get("items?a=1&b=1", params={"b": "x&y", "c": None}) == {
        "ok": True
    }
    await api.post("/items", json=Item(1), headers={"x-api-KEY": "other"})
    await api.put("/items", json=[Model(id=2)])
    await api.patch("/items", data={"a": "b c"})
    await api.delete("/items", 7)
    assert [(seen.method, seen.target, seen.body) for seen in upstream.requests] == [
        ("GET", "/v1/items?a=1&b=x%26y", b""),
        ("POST", "/v1/items", b'{"id":1,"due":null}'),
        ("PUT", "/v1/items", b'[{"id":2}]'),
        ("PATCH", "/v1/items", b"a=b+c"),
        ("DELETE", "/v1/items/7", b""),
    ]
    assert [seen.headers["x-api-key"] for seen in upstream.requests[:3]] == [
        "open-sesame",
        "other",
        "open-sesame",
    ]
    assert upstream.requests[1].headers["content-type"] == "application/json"
    assert len({seen.port for seen in upstream.requests}) == 1


async def test_decoding(api, upstream, caplog):
    upstream.script(answer(b'\xef\xbb\xbf[{"id": 1, "due": "2030-01-02"}]'))
    assert await api.get("/", type=list[Item]) == [Item(1, date(2030, 1, 2))]
    assert await api.get("/", type=list[Model]) == [Model(id=1)]
    assert "unexpected shape" in str(await failure(api.get("/", type=Item)))
    assert "Expected `object`, got `array`" in caplog.text
    upstream.script(
        answer(b"", 204),
        answer(gzip.compress(b"[1]"), content_encoding="gzip"),
        answer(b"<p>"),
    )
    assert [await api.get("/"), await api.get("/"), await api.get("/", type=bytes)] == [
        None,
        [1],
        b"<p>",
    ]
    for body in (b"<p>", b'"\xff"', b"[" * 100_000):
        upstream.script(answer(body))
        assert "other than JSON" in str(await failure(api.get("/")))
    upstream.script(answer(gzip.compress(b"[1]")[:-5], content_encoding="gzip"))
    assert "decompressed" in str(await failure(api.get("/")))


@pytest.mark.parametrize(
    "fault", [answer(status=429), answer(status=503), drop, cut_short]
)
async def test_only_idempotent_requests_are_retried(api, upstream, fault):
    upstream.script(fault, fault, answer(1), fault, answer(2), fault)
    assert await api.get("/") == 1
    assert await api.post("/", json="x", idempotent=True) == 2
    assert upstream.requests[-1].body == b'"x"'
    for call, attempts in ((api.post, 1), (api.patch, 1), (api.delete, 4)):
        upstream.requests.clear()
        await failure(call("/"))
        assert len(upstream.requests) == attempts


async def test_retry_after_is_waited_for(api, upstream):
    upstream.script(answer(status=429, retry_after="0.2"), answer(1))
    started = anyio.current_time()
    assert await api.get("/") == 1
    assert anyio.current_time() - started >= 0.19


async def test_errors_say_what_to_do_and_no_more(api, upstream):
    upstream.script(answer(b"private", 429, retry_after=45), answer(b"private", 404))
    throttled, missing = (
        await failure(api.get("/private")),
        await failure(api.get("/private")),
    )
    assert (
        str(throttled)
        == "The upstream API answered 429 (Too Many Requests). Try again in 45 s."
    )
    assert str(missing) == "The upstream API answered 404 (Not Found)."
    assert (throttled.status, throttled.retry_after, throttled.body) == (
        429,
        45,
        b"private",
    )
    assert isinstance(missing, ToolError) and "private" not in repr(missing)
    assert pickle.loads(pickle.dumps(missing)).status == 404
    assert len(upstream.requests) == 2


async def test_refused_connection():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with Client(
            f"http://127.0.0.1:{unused.getsockname()[1]}", retries=0
        ) as api:
            error = await failure(api.get("/"))
    assert (str(error), error.status) == (
        "The connection to the upstream API failed. Try again later.",
        None,
    )


@pytest.mark.parametrize("fault", [stall, trickle])
async def test_the_timeout_is_total(api, upstream, fault):
    upstream.script(fault)
    error = await failure(api.post("/", timeout=0.15))
    assert str(error).endswith(
        "did not answer within 0.15 s. The request may still have been carried out."
    )


async def test_cancellation_frees_the_only_connection(upstream):
    upstream.script(stall, answer(1))
    async with Client(upstream.url, max_connections=1) as api:
        async with anyio.create_task_group() as group:
            group.start_soon(api.get, "/")
            assert await anyio.to_thread.run_sync(upstream.stalled.wait, 30)
            assert "did not answer" in str(await failure(api.get("/", timeout=0.01)))
            group.cancel_scope.cancel()
        assert await api.get("/") == 1


async def test_callers_share_a_few_connections(upstream):
    upstream.script(lambda handler: answer(handler.path)(handler))
    answers = {}

    async def call(number):
        answers[number] = await api.get("/", number)

    async with (
        Client(upstream.url, max_connections=4) as api,
        anyio.create_task_group() as group,
    ):
        for number in range(60):
            group.start_soon(call, number)
    assert answers == {number: f"/{number}" for number in range(60)}
    assert len({seen.port for seen in upstream.requests}) == 4


async def test_size_cap(upstream):
    bomb = answer(gzip.compress(b" " * 500_000), content_encoding="gzip")
    upstream.script(
        answer(b"1" * 1001),
        flood,
        bomb,
        answer(b" " * 999 + b"1"),
        answer(b" " * 2000, 404),
    )
    async with Client(upstream.url, max_response_bytes=1000) as api:
        for _ in range(3):
            assert "more than 1000 bytes" in str(await failure(api.get("/")))
        assert await api.get("/") == 1
        assert "404" in str(await failure(api.get("/")))
    assert not upstream.flooded


async def test_a_name_cannot_leave_the_base_path(api, upstream):
    for name in (
        "..",
        ".",
        "../../admin",
        "%2e%2E/x",
        "..%2fx",
        "%252e%252e/x",
        "..\\x",
        "..;/x",
        "a" * 9000,
    ):
        for arguments in ([f"/items/{name}"], ["/items", name]):
            if arguments[1:] != [
                "%252e%252e/x"
            ]:  # escaped once more, that one is only a name
                with pytest.raises(ToolError, match="not sent"):
                    await api.get(*arguments)
    with pytest.raises(ToolError, match="empty"):
        await api.delete("/items", "")
    assert upstream.requests == []


async def test_names_stay_text(api, upstream):
    await api.get("/items", "a/b?c=d#e 100%", "notes")
    await api.get("/items/C# é\r\n..x/notes")
    await api.get("things:search")
    assert [seen.target for seen in upstream.requests] == [
        "/v1/items/a%2Fb%3Fc%3Dd%23e%20100%25/notes",
        "/v1/items/C%23%20%C3%A9%0D%0A..x/notes",
        "/v1/things:search",
    ]
    with pytest.raises(ValueError, match="x-note header must be one line"):
        await api.get("/", headers={"X-Note": "a\r\nX-Admin: 1"})


async def test_no_other_origin_is_contacted(api, upstream, elsewhere):
    host = elsewhere.url.removeprefix("http://")
    for url in (
        elsewhere.url,
        f"//{host}",
        f"{upstream.url}@{host}/v1",
        f"{upstream.url}/v10",
    ):
        with pytest.raises(ToolError, match="outside"):
            await api.get(url)
    assert await api.get(f"{upstream.url}/v1/x") == {"ok": True}
    for target in (
        elsewhere.url,
        f"//{host}/v1",
        upstream.url.replace("http", "https"),
        "http://[bad",
    ):
        upstream.script(
            answer(status=302, location=target),
            answer([1], link=f'<{target}>; rel="next"'),
        )
        assert "another origin" in str(await failure(api.get("/")))
        assert "another origin" in str(await failure(everything(api.iterate("/"))))
    upstream.script(answer({"items": [1], "next": elsewhere.url}))
    assert "another origin" in str(
        await failure(everything(api.iterate("/", cursor="next")))
    )
    assert elsewhere.requests == []


async def test_redirects_within_the_origin(api, upstream):
    upstream.script(
        answer(status=301, location="moved"),
        answer(status=303, location="/done"),
        answer(1),
    )
    assert await api.post("/old", json=5) == 1
    assert [(seen.method, seen.path, seen.body) for seen in upstream.requests[1:]] == [
        ("POST", "/v1/moved", b"5"),
        ("GET", "/done", b""),
    ]
    assert upstream.requests[-1].headers["x-api-key"] == "open-sesame"
    upstream.script(answer(status=307, location="/again"))
    assert "redirected more than 5" in str(await failure(api.get("/")))


async def test_cookies_are_not_kept(api, upstream):
    upstream.script(answer(set_cookie="user=first"))
    await api.get("/", headers={"Cookie": "user=first"})
    await api.get("/")
    assert "cookie" not in upstream.requests[1].headers


async def test_credentials_are_sent_and_never_logged(upstream, caplog):
    caplog.set_level(logging.DEBUG, "arbormcp")
    upstream.script(answer(status=307, location="/next"), answer(status=500))
    url = upstream.url.replace("//", "//me:sesame%2F1@") + "?key=sesame-2"
    headers = {"X-Shop-Key": "sesame-3", "Accept-Language": "en-GB,en"}
    async with Client(
        url,
        headers=headers,
        params={"access_token": "sesame-4"},
        retries=QUICK,
        context="shop",
    ) as api:
        await failure(api.get("/x?key=mine", headers={"X-Token": "Bearer sesame-5"}))
    login = base64.b64encode(b"me:sesame/1").decode()
    for seen in upstream.requests:
        assert seen.headers["authorization"] == f"Basic {login}"
        assert seen.query == {"key": "sesame-2", "access_token": "sesame-4"}
    assert {record.name for record in caplog.records} == {"arbormcp.shop"}
    assert all(
        text in caplog.text
        for text in ("Request method=GET", "status=500", "Retrying", "en-GB,en")
    )
    assert "sesame" not in caplog.text and login not in caplog.text
    assert redact(f"sesame/1 sesame-2 sesame-3 sesame-4 sesame-5 {login}") == " ".join(
        ["[REDACTED]"] * 6
    )


async def test_proxy_from_the_environment(upstream, elsewhere, monkeypatch):
    monkeypatch.setenv("http_proxy", elsewhere.url)
    for bypass in ("", "127.0.0.1"):
        monkeypatch.setenv("no_proxy", bypass)
        async with Client(upstream.url) as api:
            await api.get("/x")
    assert [seen.target for seen in elsewhere.requests + upstream.requests] == [
        f"{upstream.url}/x",
        "/x",
    ]


async def test_tls_is_verified(tmp_path, caplog):
    key, name = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=test"),
    )
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2099, 1, 1)
        )
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]),
            critical=False,
        )
        .sign(key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )
    pem = tmp_path / "server.pem"
    pem.write_bytes(
        certificate
        + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    serving, trusting = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    serving.load_cert_chain(pem)
    trusting.load_verify_locations(cadata=certificate.decode())
    with Upstream(tls=serving) as upstream:
        async with Client(upstream.url, retries=0) as api:
            await failure(api.get("/"))
        assert "CERTIFICATE_VERIFY_FAILED" in caplog.text
        async with Client(upstream.url, verify=trusting) as api:
            assert await api.get("/") == {"ok": True}


async def test_trace_context(api, upstream):
    span = trace.SpanContext(
        0xAB, 0xCD, False, trace.TraceFlags(1), trace.TraceState([("a", "b")])
    )
    with trace.use_span(trace.NonRecordingSpan(span)):
        await api.get("/")
    await api.get("/")
    traced, plain = (seen.headers for seen in upstream.requests)
    assert (traced["traceparent"], traced["tracestate"]) == (
        f"00-{'ab':0>32}-{'cd':0>16}-01",
        "a=b",
    )
    assert "traceparent" not in plain


async def test_misuse_is_explained(api, upstream):
    for url in (
        "",
        "api.invalid/v1",
        "ftp://api.invalid",
        "http://me:pass/word@api.invalid",
    ):
        with pytest.raises(ValueError, match=r"^base_url must"):
            Client(url)
    with pytest.raises(RuntimeError, match="not open"):
        await Client(upstream.url).get("/")
    with pytest.raises(TypeError, match="'param'"):
        await api.get("/", param={})
    with pytest.raises(TypeError, match="params="):
        await api.get("/", {"a": 1})


async def test_get_paginated(api, upstream):
    upstream.script(
        answer([{"id": 1}], x_total_count=500),
        answer({"data": {"rows": [2]}}, x_total_count="?"),
    )
    page = await api.get_paginated("/items", page=3, per_page=200, type=Item)
    assert (page.items, page.total_count) == ([Item(1)], 500)
    page = await api.get_paginated("/items", items="data.rows")
    assert (page.items, page.total_count) == ([2], None)
    assert [seen.query for seen in upstream.requests] == [
        {"page": "3", "per_page": "100"},
        {},
    ]
    assert "no list at 'items'" in str(await failure(api.get_paginated("/items")))


@pytest.mark.parametrize(
    ("pages", "options", "queries"),
    [
        (
            [answer([1], link='</a>; rel="last", <?at=x,y>; rel="NEXT"'), answer([2])],
            {},
            ["q=1", "at=x,y"],
        ),
        (
            [answer([1]), answer([2]), answer([])],
            {"page_param": "p", "first_page": 1},
            ["q=1", "q=1&p=2", "q=1&p=3"],
        ),
        (
            [answer([1], x_total_count=2), answer([2], x_total_count=2)],
            {"first_page": 1},
            ["q=1", "q=1&page=2"],
        ),
        ([answer([1, 2], link="</a>; rel=first")], {}, ["q=1"]),
        (
            [
                answer({"items": [1], "meta": {"next": "a=&"}}),
                answer({"items": [], "meta": {"next": 0}}),
                answer({"items": [2], "meta": {"next": ""}}),
            ],
            {"cursor": "meta.next", "cursor_param": "after"},
            ["q=1", "q=1&after=a%3D%26", "q=1&after=0"],
        ),
        (
            [answer([1], link='<?a=1;b>; title="c=d, <e>"; rel=next'), answer([2])],
            {},
            ["q=1", "a=1;b"],
        ),
        (
            [
                answer({"items": [1], "next": "/v1/items?c=2"}),
                answer({"items": [2], "next": False}),
            ],
            {"cursor": "next"},
            ["q=1", "c=2"],
        ),
        (
            [
                answer({"items": [1, 2], "next": "/a"}),
                answer({"items": [], "next": "/a"}),
            ],
            {"cursor": "next"},
            ["q=1", "q=1&cursor=%2Fa"],
        ),
    ],
    ids=[
        "link",
        "number",
        "total",
        "single",
        "cursor",
        "punctuated",
        "relative",
        "feed",
    ],
)
async def test_iterate(api, upstream, pages, options, queries):
    upstream.script(*pages)
    assert await everything(api.iterate("/items", params={"q": 1}, **options)) == [1, 2]
    assert [seen.target for seen in upstream.requests] == [
        f"/v1/items?{query}" for query in queries
    ]


async def test_typed_arguments_are_sent_as_their_values(api, upstream):
    state = Enum("State", {"OPEN": "open"}, type=str).OPEN
    values = {
        "state": state,
        "since": datetime(2030, 1, 2),
        "ids": [1, None, 2],
        "tags": {"a"},
        "no": None,
    }
    await api.post("/items", state, params=values, data=values)
    query = "state=open&since=2030-01-02T00%3A00%3A00&ids=1&ids=2&tags=a"
    assert (upstream.requests[0].target, upstream.requests[0].body) == (
        f"/v1/items/open?{query}",
        query.encode(),
    )


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"json": {"avg": float("nan")}}, ValueError, "avg: NaN"),
        ({"json": {}, "data": {"a": 1}}, TypeError, "one body"),
        ({"params": {"filter": {"a": 1}}}, TypeError, "'filter' cannot be a mapping"),
    ],
)
async def test_a_request_that_would_change_on_the_way_is_not_sent(
    api, upstream, options, error, words
):
    with pytest.raises(error, match=words):
        await api.post("/items", **options)
    assert not upstream.requests


async def test_half_of_a_compressed_body_does_not_pass_for_the_whole(api, upstream):
    upstream.script(
        answer(gzip.compress(b"a") + gzip.compress(b"b"), content_encoding="gzip")
    )
    assert "decompressed" in str(await failure(api.get("/", type=bytes)))


async def test_iterate_is_lazy_and_reports_a_walk_that_cannot_finish(api, upstream):
    upstream.script(lambda handler: answer([len(upstream.requests)])(handler))
    items = api.iterate("/", max_pages=3, first_page=1)
    assert await anext(items) == len(upstream.requests) == 1
    assert "more than 3 pages" in str(await failure(everything(items)))
    for page in (
        answer({"items": [1]}),
        answer([1], x_total_count=9),
        answer([1], link="</a>; rel=next"),
    ):
        upstream.script(page)
        assert "same page twice" in str(await failure(everything(api.iterate("/"))))
    upstream.script(answer([]), answer(b"", 204))
    assert (
        await everything(api.iterate("/")) == await everything(api.iterate("/")) == []
    )


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
async def test_a_write_is_not_repeated_after_a_302(api, upstream, method):
    upstream.script(answer(status=302, location="/v1/items"), answer(1))
    error = await failure(api.request(method, "/items/7"))
    assert (error.status, error.headers["location"]) == (302, "/v1/items")
    assert len(upstream.requests) == 1


async def test_a_login_in_a_redirect_is_not_used(api, upstream):
    target = upstream.url.replace("//", "//a:b@") + "/x#part"
    upstream.script(answer(status=302, location=target), answer(1))
    assert await api.get("/") == 1
    assert upstream.requests[1].target == "/x"
    assert "authorization" not in upstream.requests[1].headers


async def test_a_refusal_with_retry_after_is_a_rate_limit(api, upstream):
    upstream.script(answer(status=403, retry_after="0.01"), answer(1))
    assert await api.get("/") == 1
    for refusal in (answer(status=403), answer(status=404, retry_after=1)):
        upstream.script(refusal, answer(1))
        assert "again" not in str(await failure(api.get("/")))


@pytest.mark.parametrize("header", ["0", "Wed, 21 Oct 2015 07:28:00 GMT"])
async def test_no_wait_of_zero_is_named(api, upstream, header):
    upstream.script(answer(status=429, retry_after=header))
    assert str(await failure(api.get("/"))).endswith("Requests). Try again later.")


@pytest.mark.parametrize(
    ("body", "label", "text"),
    [
        (b"\xef\xbb\xbfa b\n", "text/plain", "a b\n"),
        (b"12", "text/plain", "12"),
        (b"", "text/csv", ""),
        (b"caf\xe9", "text/html; charset=ISO-8859-1", "café"),
        (b'"a"', "application/json", "a"),
        (b'"a"', "text/plain", "a"),
    ],
)
async def test_text(api, upstream, body, label, text):
    zipped = answer(gzip.compress(body), content_type=label, content_encoding="gzip")
    upstream.script(answer(body, content_type=label), zipped)
    assert await api.get("/", type=str) == await api.get("/", type=str) == text


async def test_an_optional_type(api, upstream):
    upstream.script(answer({"id": 1}), answer(b"", 204))
    assert [await api.get("/", type=Item | None) for _ in "ab"] == [Item(1), None]


async def test_keys_that_hold_dots(api, upstream):
    upstream.script(
        answer({"a.b": {"c": [1]}, "@odata.nextLink": f"{upstream.url}/v1/?skip=1"}),
        answer({"a": {"b.c": [2]}}),
    )
    walk = api.iterate("/", items="a.b.c", cursor="@odata.nextLink")
    assert await everything(walk) == [1, 2]


@pytest.mark.parametrize("last", [{"items": None}, {}])
async def test_a_last_page_without_a_list(api, upstream, last):
    upstream.script(answer({"items": [1]}), answer(last))
    assert await everything(api.iterate("/")) == [1]


@pytest.mark.parametrize(
    ("options", "name", "step"),
    [
        ({}, "page", 3),
        ({"first_page": 0}, "page", 3),
        ({"params": {"page": 0}}, "page", 3),
        ({"offset_param": "from"}, "from", 1),
        ({"page_param": "offset"}, "offset", 1),
    ],
)
async def test_pages_from_zero_and_offsets(api, upstream, options, name, step):
    def page(handler):
        start = int(handler.seen.query.get(name, 0)) * step
        answer(list(range(7))[start : start + 3])(handler)

    upstream.script(page)
    assert await everything(api.iterate("/", **options)) == list(range(7))


@pytest.mark.parametrize("status", [500, 502, 504])
async def test_a_write_that_may_have_run_is_not_said_to_be_worth_repeating(
    api, upstream, status
):
    upstream.script(answer(status=status))
    said = str(await failure(api.post("/")))
    assert said.endswith("). The request may still have been carried out.")
    upstream.script(answer(status=429))
    assert str(await failure(api.post("/"))).endswith("Try again later.")


@pytest.mark.parametrize(
    ("count", "headers", "params"),
    [
        (30, {}, {}),
        (3, {}, {"per_page": 3}),
        (3, {"X-Total-Pages": "2"}, {}),
        (3, {"X-Total": "4"}, {}),
    ],
)
@pytest.mark.parametrize("option", ["page_param", "offset_param"])
async def test_an_ignored_parameter_is_an_error_where_there_may_be_more(
    api, upstream, count, headers, params, option
):
    def page(handler):
        first = int(handler.seen.query.get("skip", 0))
        answer(list(range(first, first + count)), **headers)(handler)

    upstream.script(page)
    with pytest.raises(UpstreamError, match="ignores 'pgae'"):
        await everything(api.iterate("/", params=params, **{option: "pgae"}))


@pytest.mark.parametrize(
    ("size", "count"), [("pagesize", 3), ("page[size]", 20), ("Top", 1), ("limit", 1)]
)
async def test_a_page_of_the_size_that_was_asked_for_is_not_taken_for_the_list(
    api, upstream, size, count
):
    def page(handler):
        answer(list(range(int(handler.seen.query[size]))))(handler)

    upstream.script(page)
    with pytest.raises(UpstreamError, match="ignores 'page'"):
        await everything(api.iterate("/", params={size: count}))


@pytest.mark.parametrize("name", ["pageNo", "page_num", "pageIndex", "page[offset]"])
async def test_pages_of_a_fixed_size_are_not_taken_for_the_list(api, upstream, name):
    def page(handler):
        answer([int(handler.seen.query.get(name, 0))] * 20)(handler)

    upstream.script(page)
    with pytest.raises(UpstreamError, match="ignores 'page'"):
        await everything(api.iterate("/"))


@pytest.mark.parametrize("count", [10, 19, 20, 100])
@pytest.mark.parametrize("options", [{}, {"first_page": 1}, {"offset_param": "skip"}])
async def test_a_list_without_pages_is_whole_at_any_length(
    api, upstream, count, options
):
    upstream.script(answer(list(range(count))))
    assert await everything(api.iterate("/", **options)) == list(range(count))


@pytest.mark.parametrize(
    ("rest", "is_whole"),
    [
        ({"next_cursor": "b"}, False),
        ({"resumptionToken": "b"}, False),
        ({"isLast": False}, False),
        ({"totalElements": 2}, False),
        ({"paging": {"cursors": {"after": "b"}}}, True),
        ({"next_billing_date": "2030-01-01", "done": False, "total_votes": 9}, True),
        ({"has_more": True}, False),
        ({"meta": {"total": 2}}, False),
        ({"total": 1, "next_cursor": None, "prev_cursor": "a"}, True),
        ({"nextSyncToken": "s"}, True),
        ({"info": {"endCursor": "a", "hasNextPage": False}}, True),
    ],
)
async def test_a_missing_cursor_is_an_error_where_there_may_be_more(
    api, upstream, rest, is_whole
):
    upstream.script(answer({"items": [1], **rest}))
    walk = everything(api.iterate("/", cursor="nxet"))
    if is_whole:
        assert await walk == [1]
    else:
        with pytest.raises(UpstreamError, match="nothing at 'nxet'"):
            await walk


def sliced(upstream, total, size, *, most=1000, offset="", number="", first=1):
    """A bare list, by an API that knows `limit` and the parameters named here."""

    def page(handler):
        query = handler.seen.query
        length = min(int(query.get("limit", size)), most)
        start = int(query.get(offset, 0))
        start += (int(query.get(number, first)) - first) * length
        answer(list(range(total))[start : start + length])(handler)

    upstream.script(page)


@pytest.mark.parametrize(
    ("size", "names"),
    [
        (7, {}),
        (7, {"most": 7, "offset": "startIndex"}),
        (7, {"most": 7, "number": "p"}),
        (7, {"most": 7, "number": "p", "first": 0}),
        (20, {"most": 20}),
    ],
)
async def test_a_first_page_is_not_taken_for_the_list(api, upstream, size, names):
    sliced(upstream, size + 1, size, **names)
    with pytest.raises(UpstreamError, match="ignores 'page'"):
        await everything(api.iterate("/"))


@pytest.mark.parametrize(
    ("total", "names", "params"),
    [
        (7, {}, {}),
        (3, {}, {"limit": 3}),
        (20, {"offset": "skip"}, {}),
        (20, {"number": "p"}, {"limit": 20}),
    ],
)
async def test_a_list_that_fits_its_first_page_is_whole(
    api, upstream, total, names, params
):
    sliced(upstream, total, 50, **names)
    assert await everything(api.iterate("/", params=params)) == list(range(total))


@pytest.mark.parametrize(("name", "value"), [("from", 1990), ("size", 42), ("p", "a")])
async def test_a_filter_is_not_mistaken_for_paging(api, upstream, name, value):
    upstream.script(lambda handler: answer([handler.seen.query[name]])(handler))
    assert await everything(api.iterate("/", params={name: value})) == [str(value)]


@pytest.mark.parametrize("status", [400, 403, 500])
async def test_a_refusal_of_guessed_names_does_not_fail_a_whole_list(
    api, upstream, status
):
    def page(handler):
        is_guess = handler.seen.query.keys() - {"page"}
        answer(list(range(20)), status if is_guess else 200)(handler)

    upstream.script(page)
    assert await everything(api.iterate("/")) == list(range(20))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x-next-cursor", "b"),
        ("x-ms-continuation", "b"),
        ("x-has-more", "True"),
        ("x-total-records", "8"),
        ("x-pagination-page-count", "2"),
        ("x-pagination", '{"TotalCount": 8}'),
        ("content-range", "items 0-6/8"),
    ],
)
async def test_a_header_that_shows_more_is_named(api, upstream, name, value):
    upstream.script(answer(list(range(7)), **{name: value}))
    assert f"it has '{name}" in str(await failure(everything(api.iterate("/"))))


async def test_headers_that_show_no_more(api, upstream):
    headers = {
        "x-ratelimit-total": 60,
        "x-total-queries": 60,
        "x-vault-token": "a",
        "x-next-refresh": 60,
        "x-next-cursor": "",
        "x-cursor": "a",
        "x-total-pages": 1,
        "content-range": "0-1/2",
    }
    upstream.script(answer([1, 2], **headers))
    assert await everything(api.iterate("/")) == [1, 2]


@pytest.mark.parametrize("last", [{}, {"x_next": ""}, {"x_next": "null"}])
async def test_a_cursor_in_a_header(api, upstream, last):
    upstream.script(answer([1], x_next="007"), answer([2], **last))
    assert await everything(api.iterate("/", cursor="X-Next")) == [1, 2]
    assert upstream.requests[1].query == {"cursor": "007"}


@pytest.mark.parametrize(
    ("items", "options"), [([1], {"cursor": "nxet"}), ([], {"cursor": "x"}), ([], {})]
)
@pytest.mark.parametrize("name", ["after", "bookmark"])
async def test_a_field_that_leads_to_more_is_named(api, upstream, name, items, options):
    def page(handler):
        is_second = handler.seen.query.get(name) == "b"
        answer({"items": [2] if is_second else items, "paging": {name: "b"}})(handler)

    upstream.script(page)
    said = str(await failure(everything(api.iterate("/", **options))))
    assert f"'paging.{name}' leads to more" in said


def numbered_pages(upstream, first, count, below_first, item=lambda id: id):
    """Pages of three items. `below_first` is a status, "empty" or "clamped"."""

    def page(handler):
        index = int(handler.seen.query.get("p", first)) - first
        if index < 0 and below_first != "clamped":
            return answer([], 200 if below_first == "empty" else below_first)(handler)
        ids = range(count)[max(index, 0) * 3 :][:3]
        body = {"items": list(map(item, ids)), "request": len(upstream.requests)}
        answer(body)(handler)

    upstream.script(page)


@pytest.mark.parametrize("count", [0, 2, 3, 4, 10])
@pytest.mark.parametrize("first", [0, 1])
async def test_iterate_finds_the_number_of_the_first_page(api, upstream, first, count):
    def item(id):
        return {"id": id, "views": len(upstream.requests)}

    numbered_pages(upstream, first, count, 400, item)
    found = await everything(api.iterate("/", page_param="p"))
    assert [item["id"] for item in found] == list(range(count))


@pytest.mark.parametrize(
    ("first", "below_first"), [(1, 400), (1, "empty"), (1, "clamped"), (0, 400)]
)
async def test_items_that_always_change_are_all_given_or_an_error(
    api, upstream, first, below_first
):
    numbered_pages(
        upstream, first, 7, below_first, lambda id: [id, len(upstream.requests)]
    )
    walk = everything(api.iterate("/", page_param="p"))
    if below_first == "clamped" or first == 0:
        assert "needs first_page=" in str(await failure(walk))
    else:
        assert [id for id, _ in await walk] == list(range(7))


@pytest.mark.parametrize("body", [b"Created", b'{"id": "x"}', b"1" * 200])
async def test_an_unusable_answer_to_a_write_says_that_it_was_done(upstream, body):
    upstream.script(answer(body, 201))
    async with Client(upstream.url, max_response_bytes=100) as api:
        assert "do not repeat it" in str(await failure(api.post("/", type=Item)))
        assert "carried out" not in str(await failure(api.get("/", type=Item)))


@pytest.mark.parametrize("status", [404, 429, 500])
async def test_a_failure_after_see_other_does_not_invite_a_second_write(
    api, upstream, status
):
    upstream.script(answer(status=303, location="/7"), answer(status=status))
    error = await failure(api.post("/"))
    assert str(error).endswith("). The request may still have been carried out.")
    assert not error.retryable


async def test_an_error_in_place_of_a_page_does_not_end_the_walk_quietly(api, upstream):
    upstream.script(answer({"items": [1], "next": "a"}), answer({"error": "limited"}))
    error = await failure(everything(api.iterate("/", cursor="next")))
    assert "an error in place of a page" in str(error)
