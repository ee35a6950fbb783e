"""The one table of the protocol's own methods."""

from functools import partial

from arbormcp._core.methods import handshake
from arbormcp._core.methods.catalog import Catalog
from arbormcp._core.methods.completion import complete
from arbormcp._core.methods.listings import Listings
from arbormcp._core.methods.prompts import get_prompt
from arbormcp._core.methods.resources import read_resource
from arbormcp._core.methods.routes import Route, route
from arbormcp._core.methods.subscriptions import Subscriptions
from arbormcp._core.methods.tools import call_tool
from arbormcp._wire import params
from arbormcp._wire.listings import LISTINGS


def core_routes(
    catalog: Catalog, listings: Listings, subscriptions: Subscriptions
) -> dict[str, Route]:
    """Extensions add to the result."""
    modern_only = partial(route, legacy=False)
    legacy_only = partial(route, stateless=False)
    routes = {
        "tools/call": route(partial(call_tool, catalog), params.Named),
        "prompts/get": route(partial(get_prompt, catalog), params.Named),
        "resources/read": route(partial(read_resource, catalog), params.Located),
        "completion/complete": route(partial(complete, catalog), params.Complete),
        "server/discover": modern_only(partial(handshake.discover, catalog)),
        "subscriptions/listen": modern_only(subscriptions.listen, params.Listen),
        "initialize": legacy_only(
            partial(handshake.initialize, catalog), params.Initialize, early=True
        ),
        "ping": legacy_only(handshake.ping, early=True),
        "logging/setLevel": legacy_only(handshake.set_level, params.SetLevel),
        "resources/subscribe": legacy_only(subscriptions.subscribe, params.Located),
        "resources/unsubscribe": legacy_only(subscriptions.unsubscribe, params.Located),
    }
    for kind, method, *_ in LISTINGS.values():
        routes[method] = route(partial(listings.page, kind), params.Listing)
    return routes
