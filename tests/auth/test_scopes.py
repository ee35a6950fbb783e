"""`scopes=` hides a definition from those who lack them, and refuses their calls."""

import pytest

from tests.support import (
    KEY,
    ROOT,
    Child,
    events,
    legacy,
    request,
    serving_http,
    text_of,
)
from tests.support.guarded import ADMIN, GUARDED, READER
from tests.support.issuer import bearer

GUARDED_CALLS = [
    ("tools/call", {"name": "purge"}),
    ("resources/read", {"uri": "text://payroll"}),
    ("resources/read", {"uri": "staff://ada"}),
    ("resources/read", {"uri": "list://customers"}),
    ("prompts/get", {"name": "audit"}),
    ("ops.restart", {}),
    ("lists.get", {"id": "customers"}),
]


@pytest.mark.parametrize("era", [request, legacy])
@pytest.mark.parametrize(("method", "params"), GUARDED_CALLS)
def test_calls(web, era, method, params):
    refused = web.ask(era(method, params), READER)
    assert refused.status_code == 403
    assert refused.json()["error"]["data"] == {"requiredScopes": ["admin"]}
    assert (
        refused.headers["www-authenticate"]
        == 'Bearer realm="mcp", error="insufficient_scope", scope="admin"'
    )
    for allowed in ADMIN, bearer(KEY):
        assert not web.ask(era(method, params), allowed).json()["result"].get("isError")


def test_a_refusal_comes_before_any_word_on_the_arguments(web):
    message = request("tools/call", {"name": "purge", "arguments": {"days": "many"}})
    assert "days" in text_of(web.ask(message, ADMIN).json())
    assert web.ask(message, READER).json()["error"]["code"] == 403


def test_a_batch_is_checked_member_by_member(web):
    batch = [
        legacy("tools/call", {"name": name}, id=name) for name in ("purge", "whoami")
    ]
    purge, whoami = web.post("/mcp", json=batch, headers=READER).json()
    assert purge["error"]["code"] == 403
    assert "result" in whoami


@pytest.mark.parametrize("era", [request, legacy])
@pytest.mark.parametrize(
    ("method", "member", "field", "hidden"),
    [
        ("tools/list", "tools", "name", {"purge"}),
        ("prompts/list", "prompts", "name", {"audit"}),
        ("resources/list", "resources", "uri", {"text://payroll", "list://customers"}),
        (
            "resources/templates/list",
            "resourceTemplates",
            "uriTemplate",
            {"staff://{name}"},
        ),
        ("lists.list", "lists", "id", {"customers"}),
    ],
)
def test_listings(web, era, method, member, field, hidden):
    full, filtered = (
        web.ask(era(method), caller).json()["result"] for caller in (ADMIN, READER)
    )
    everything, visible = (
        {entry[field] for entry in result[member]} for result in (full, filtered)
    )
    assert visible and everything - visible == hidden
    if (
        era is request and method != "lists.list"
    ):  # though the server's own cache_scope is public
        assert full["cacheScope"] == filtered["cacheScope"] == "private"


def test_guarded_contents_are_private_on_a_public_server(web):
    for uri in "text://payroll", "staff://ada", "list://customers":
        result = web.ask(request("resources/read", {"uri": uri}), ADMIN).json()[
            "result"
        ]
        assert result["cacheScope"] == "private"


@pytest.mark.parametrize(
    ("ref", "argument", "values"),
    [
        ({"type": "ref/prompt", "name": "audit"}, "area", ["finance", "legal"]),
        ({"type": "ref/resource", "uri": "staff://{name}"}, "name", ["ada"]),
        ({"type": "ref/resource", "uri": "staff://someone"}, "name", ["ada"]),
    ],
)
def test_completion(web, ref, argument, values):
    message = request(
        "completion/complete", {"ref": ref, "argument": {"name": argument, "value": ""}}
    )
    assert web.ask(message, ADMIN).json()["result"]["completion"]["values"] == values
    assert web.ask(message, READER).json()["error"]["message"].startswith("Unknown")


@pytest.mark.parametrize(
    ("method", "typo"), [("tools/call", "purg"), ("prompts/get", "audi")]
)
def test_suggestions(web, method, typo):
    message = request(method, {"name": typo})
    assert "Did you mean" in web.ask(message, ADMIN).text
    assert "Did you mean" not in web.ask(message, READER).text


def test_listening(web):
    uris = ["text://motd", "text://payroll", "staff://ada"]
    message = request(
        "subscriptions/listen", {"notifications": {"resourceSubscriptions": uris}}
    )
    for caller, granted in (ADMIN, uris), (READER, uris[:1]):
        with web.streamed(message, caller) as response:
            assert (
                next(events(response))["params"]["notifications"][
                    "resourceSubscriptions"
                ]
                == granted
            )


def test_subscribing(web, monkeypatch):
    monkeypatch.setitem(web.headers, "authorization", READER["authorization"])
    session = web.session()
    assert (
        web.ask(legacy("resources/subscribe", {"uri": "text://motd"}), session).json()[
            "result"
        ]
        == {}
    )
    for uri in "text://payroll", "staff://ada":
        assert (
            web.ask(legacy("resources/subscribe", {"uri": uri}), session).json()[
                "error"
            ]["code"]
            == -32002
        )


def test_with_auth_disabled_nobody_has_a_scope():
    script = "from tests.support.guarded_server import server; server.run()"
    with serving_http(
        "-c",
        script,
        env={
            "MCP_API_KEY": "",
            "MCP_AUTH_DISABLED": "true",
            "PYTHONPATH": ROOT,
        },
    ) as web:
        assert web.ask(request("tools/call", {"name": "purge"})).status_code == 403
        assert web.ask(request("prompts/get", {"name": "greet"})).status_code == 200


def test_stdio_is_trusted():
    with Child(GUARDED) as child:
        assert text_of(child.ask(request("tools/call", {"name": "purge"}))) == "purged"
