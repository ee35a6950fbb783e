"""What a person's browser shows when signing in fails, and the pages for one person."""

import re
from html import unescape

import pytest

from arbormcp import HTTPConfig
from arbormcp._pages.layout import notice
from arbormcp._wire.ambient import current_call
from arbormcp.auth import Principal
from tests.auth.login.provider import query_of
from tests.auth.login.rig import (
    ORIGIN,
    Visitor,
    answer_in,
    is_dead_end,
    login_at,
    serving,
    shop,
)

pytestmark = pytest.mark.anyio


def links_in(page):
    found = re.findall(r'href="([^"]+)">([^<]+)<', page.text)
    return {label: unescape(url) for url, label in found}


async def shown_after(visitor, way_back):
    """The page that a browser ends on, which can be reloaded."""
    onward = await visitor.get(way_back, headers={"accept": "text/html,*/*"})
    page, again = [await visitor.get(onward.headers["location"]) for _ in range(2)]
    assert page.text == again.text and "<title>" in page.text
    return page


async def through_provider(visitor, url):
    """Follows a link that leads to the provider. Gives the callback's answer."""
    onward = await visitor.get(url)
    return await visitor.get(visitor.provider.sign_in(onward.headers["location"]))


async def test_a_refused_account_is_named_and_another_is_offered(provider):
    login = login_at(provider.url, allow=lambda claims: claims["sub"] == "ada")
    async with serving(provider, login) as visitor:
        provider.person = {"sub": "eve", "email": "<eve>@example.org"}
        page = await shown_after(visitor, await visitor.at_provider())
        assert page.status_code == 403 and "&lt;eve&gt;@example.org" in page.text
        links = links_in(page)
        assert query_of(links["Return to the app"])["error"] == "access_denied"
        async with Visitor(visitor.app, provider) as stranger:
            assert is_dead_end(await stranger.get(links["Use another account"]))

        provider.person = {"sub": "ada"}
        answer = answer_in(
            await through_provider(visitor, links["Use another account"])
        )
        assert "login" in provider.entrances[-1]["prompt"]
        assert (
            await visitor.status((await visitor.redeem(answer["code"])).json()) == 200
        )


async def test_cancelling_at_the_provider(visitor):
    way_back = (await visitor.at_provider()).replace(
        "?code=", "?error=access_denied&x="
    )
    page = await shown_after(visitor, way_back)
    assert "cancelled" in page.text
    retried = await through_provider(visitor, links_in(page)["Try again"])
    assert "code" in answer_in(retried)


async def test_a_wrong_client_secret_is_the_operators_to_mend(
    visitor, provider, caplog
):
    provider.refuses = lambda form: "invalid_client"
    page = await shown_after(visitor, await visitor.at_provider())
    assert "operator has to mend" in page.text and "Retry" not in page.text
    assert list(links_in(page)) == ["Return to the app"]
    assert "MCP_LOGIN_CLIENT_SECRET" in caplog.text


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("x" * 101, "x" * 99 + "…"),
        ("x" * 100, "x" * 100 + "<"),
        ("\u3164\u2800", "Let an unnamed app use"),
        (None, "Let an unnamed app use"),
    ],
)
async def test_a_clients_name_is_never_blank_or_silently_cut(visitor, name, shown):
    visitor.client_id = await visitor.new_client(client_name=name)
    assert shown in (await visitor.authorize()).text


async def test_on_plain_loopback_the_cookie_is_one_that_safari_keeps(provider):
    resource = "http://127.0.0.1:8080/mcp"
    async with serving(provider, login_at(provider.url, resource=resource)) as visitor:
        cookie = (await visitor.authorize(resource=resource)).headers["set-cookie"]
    assert "Secure" not in cookie and "__Host-" not in cookie and "HttpOnly" in cookie


@pytest.fixture
async def personal(provider):
    """A visitor to a server with a page `note`, and that server's `SignedInPages`."""
    login = login_at(provider.url, allow=lambda claims: claims["sub"] != "mallory")
    server, found = shop(login), []

    async def note(request, principal, subject):
        return notice("Note", f"{request.method} of [{subject}] by {principal.id}")

    @server.tool
    async def add_page() -> None:
        found.append(current_call.get().services.signed_in_pages)
        found[0].handlers["note"] = note

    app = server.http_app(HTTPConfig(auth=login, allowed_hosts=["mcp.example.com"]))
    async with app.lifespan(), Visitor(app, provider) as visitor:
        await visitor.call(await visitor.sign_in(), "add_page")
        visitor.cookies.clear()
        yield visitor, found[0]


async def opened(visitor, url):
    return await visitor.get((await through_provider(visitor, url)).headers["location"])


async def test_a_link_opens_only_for_its_person(personal, provider):
    visitor, pages = personal
    ada = f"{provider.url}#ada"
    link = pages.link(Principal(ada), "note", "7")
    assert pages.link(Principal("api-key"), "note", "7") is None

    provider.person = {"sub": "mallory"}
    refused = await opened(visitor, link)
    assert refused.status_code == 403 and "mallory may not" in refused.text
    provider.person = {"sub": "bob"}
    page = await opened(visitor, link)
    assert page.status_code == 403 and "signed in as bob" in page.text
    assert (await visitor.post(link)).status_code == 403
    assert (
        f"GET of [] by {provider.url}#bob"
        in (await visitor.get(pages.url("note"))).text
    )

    provider.person = {"sub": "ada"}
    page = await opened(visitor, links_in(page)["Use another account"])
    assert f"GET of [7] by {ada}" in page.text
    assert "offline_access" not in provider.entrances[-1]["scope"]


async def test_a_page_takes_forms_only_from_itself_and_for_ten_minutes(
    personal, provider, skip
):
    visitor, pages = personal
    link = pages.link(Principal(f"{provider.url}#ada"), "note", "7")
    assert is_dead_end(await visitor.post(link))
    await opened(visitor, link)
    assert "POST of [7]" in (await visitor.post(link, headers={"origin": ORIGIN})).text
    for origin in "https://other.example.org", "null":
        assert (await visitor.post(link, headers={"origin": origin})).status_code == 403
    cookie = "; ".join(map("=".join, visitor.cookies.items()))
    skip(601)
    assert is_dead_end(await visitor.post(link, headers={"cookie": cookie}))
