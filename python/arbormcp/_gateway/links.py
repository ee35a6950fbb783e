"""Sees that a resource link leads back to the server that gave it.

Resources keep their URIs, so two mounted servers can link to the same one, as two
copies of a server will. A link that could lead elsewhere gets a URI that names its
mount: `arbormcp://production/export%3A%2F%2Flatest`. That needs no table, so it holds
on every worker and after a restart.

Under a contract, only approved URIs can be read. A link to any other is signed, after a
further `/`, so that no caller can make one up.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from arbormcp._core.call.call import Call
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._core.methods.subscriptions import MAX_KEPT_URI_LENGTH
from arbormcp._support.signing import Signer
from arbormcp._support.tables import BoundedDict

from .definitions import forwarder_of
from .upstream import Upstream

MAX_LINKS = 10_000
SIGNED_SECONDS = 30 * 86_400

_SCHEME = "arbormcp://"


class Link(NamedTuple):
    upstream: Upstream
    uri: str  # As the server wrote it.
    is_signed: bool


class Links:
    """`upstreams` are all the mounted servers, in the order that settles a clash."""

    def __init__(self, run: ServerRun, upstreams: Sequence[Upstream]) -> None:
        self._registry = run.registry
        self._signer = Signer(run.keys, run.options.name, "resource link")
        self._upstreams = upstreams
        # For a caller that reads a link's URI as the server wrote it, such as from the
        # result's text. By principal and URI: the mount's id, which outlasts a reload,
        # or None if several servers linked to it.
        self._linked: BoundedDict[tuple[str, str], str | None]
        self._linked = BoundedDict(MAX_LINKS)

    def rewrite(self, call: Call, upstream: Upstream, uri: str) -> str:
        """The URI that a caller gets for a link in a result of `upstream`."""
        if upstream not in self._upstreams:  # It drains, and may have a successor.
            successors = [one for one in self._upstreams if one.id == upstream.id]
            return self.rewrite(call, successors[0], uri) if successors else uri
        if not upstream.may_have("resources") or len(uri) > MAX_KEPT_URI_LENGTH:
            return uri
        contract = upstream.mount.contract
        needs_signature = contract is not None and not contract.covers(uri)
        if not needs_signature and (
            len(self._upstreams) == 1 or self._leads_to(upstream, uri)
        ):
            return uri
        key = call.peer.owner, uri
        is_alone = self._linked.get(key, upstream.id) == upstream.id
        self._linked[key] = upstream.id if is_alone else None
        # A web address means the same everywhere, and clients fetch it themselves.
        if uri.lower().startswith(("https://", "http://")):
            return uri
        link = f"{_SCHEME}{upstream.id}/{quote(uri, safe='', errors='replace')}"
        if needs_signature:
            link += "/" + self._signer.seal(
                None, int(time.time()) + SIGNED_SECONDS, link
            )
        return link

    def named_by(self, uri: str) -> Link | None:
        """For a URI that `rewrite` made."""
        if not uri.startswith(_SCHEME):
            return None
        link, _, signature = uri.rpartition("/")
        if is_signed := uri.isascii() and bool(self._signer.open(signature, link)):
            uri = link
        id, _, quoted = uri.removeprefix(_SCHEME).partition("/")
        original = unquote(quoted)
        # What the gateway serves itself hides a server's resource, also from a link.
        if not original or self._is_local(original):
            return None
        for upstream in self._upstreams:
            if upstream.id == id:
                return Link(upstream, original, is_signed)
        return None

    def server_of(self, call: Call, uri: str) -> Upstream | None:
        """The one server that may have a resource which no list covers."""
        candidates = self._with_resources()
        if len(candidates) == 1:
            return candidates[0]
        linked = self._linked.get((call.peer.owner, uri))
        return next((one for one in candidates if one.id == linked), None)

    def _with_resources(self) -> list[Upstream]:
        return [one for one in self._upstreams if one.may_have("resources")]

    def _is_local(self, uri: str) -> bool:
        found = self._registry.locate(uri)
        return found is not None and forwarder_of(found[0]) is None

    def _leads_to(self, upstream: Upstream, uri: str) -> bool:
        """Whether a read of `uri` as it is will reach the right place."""
        candidates = self._with_resources()
        found = self._registry.locate(uri)
        if found is None:
            return len(candidates) == 1
        forwarder = forwarder_of(found[0])
        if forwarder is None:
            return True
        # An earlier mount that has yet to start could still take the URI.
        earlier = candidates[: candidates.index(upstream)]
        is_settled = all(one.handshake or one.depends_on_caller for one in earlier)
        return forwarder.upstream is upstream and is_settled
