"""A server with `Login`, and a client with `BrowserLogin`, each on a shifted clock.

They run on releases and on today's code.
"""

import os
import sys
import time

import anyio

from arbormcp import Client, Context, HTTPConfig, Server
from arbormcp.auth import Login
from arbormcp.client import BrowserLogin
from tests.auth.login.provider import CLIENT_ID, CLIENT_SECRET
from tests.release import sign_in


def set_clock(now):
    real_time, shift = time.time, now - time.time()
    time.time = lambda: real_time() + shift


def serve():
    server = Server("old shop")
    login = Login(
        sign_in.PROVIDER,
        CLIENT_ID,
        CLIENT_SECRET,
        resource=sign_in.RESOURCE,
        allow=lambda claims: ["read"],
    )

    @server.tool(scopes=["read"])
    async def whoami(ctx: Context) -> list[str]:
        return [ctx.principal.id, await login.token(ctx)]

    server.run("http", http=HTTPConfig(auth=login))


async def call(token_file, may_sign_in):
    def open_browser(url):
        assert may_sign_in == "True", "the saved tokens were not used"
        with sign_in.Browser() as browser:
            back = browser.come_back(browser.consent(browser.open_form(url)))
            browser.get(back)

    async def open_in_thread(url):
        await anyio.to_thread.run_sync(open_browser, url)

    login = BrowserLogin(token_file=token_file, open_browser=open_in_thread)
    async with Client(sign_in.RESOURCE, auth=login) as client:
        print((await client.call_tool("whoami")).structured_content[0])


if __name__ == "__main__":
    set_clock(float(os.environ["CLOCK"]))
    if sys.argv[1:]:
        anyio.run(call, *sys.argv[1:])
    else:
        serve()
