"""The loopback address to which the browser comes back, and the page that it sees."""

import hmac
import secrets
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import parse_qsl
from weakref import WeakValueDictionary

import anyio

from arbormcp._client.errors import SignInFailed
from arbormcp._pages.layout import fill, notice, one_line
from arbormcp._pages.loopback import LoopbackSite
from arbormcp._pages.messages import PageRequest, Response

# For how long the last page can be reloaded, while the process lives.
LINGER = 60.0
# The least of that, which covers a double tap. A process waits this long to exit, and
# a port that the user chose is held no longer, since other programs may need it.
SHORTEST_LINGER = 2.0
PORT_POLL = 0.1
# The page waits this long to learn whether the code gave tokens.
OUTCOME_SECONDS = 35.0

_sites: WeakValueDictionary[int, LoopbackSite] = WeakValueDictionary()  # that linger

_GAVE_UP = "The program stopped waiting."
_REASONS = {
    "access_denied": "Access was denied",
    "invalid_scope": "The scopes were refused",
    "server_error": "The server has a fault",
    "temporarily_unavailable": "Signing in is not possible just now",
}


class Callback:
    """Waits for the first visit with our `state`. Later ones see its outcome."""

    uri: str

    def __init__(self) -> None:
        self.state = secrets.token_urlsafe(32)
        self.fields: dict[str, str] | None = None
        self._ended = threading.Event()
        self._settled = threading.Event()
        self._problem: str | None = _GAVE_UP
        self._lock = threading.Lock()  # Each visit has a thread of its own.

    async def wait(self) -> None:
        """Until `fields` has the query of the visit."""
        await anyio.to_thread.run_sync(self._ended.wait, abandon_on_cancel=True)

    def settle(self, problem: str | None) -> None:
        """Tell the page whether the visit led to tokens. Only the first call counts."""
        if not self._settled.is_set():
            self._problem = problem
            self._settled.set()

    def end(self, fields: dict[str, str] | None = None) -> None:
        """Only the first call counts. Without `fields`, the program has given up."""
        with self._lock:
            if not self._ended.is_set():
                self.fields = fields
                self._ended.set()

    def respond(self, request: PageRequest) -> Response:
        query = request.query_string.decode()
        fields = dict(parse_qsl(query, keep_blank_values=True))
        state = fields.get("state", "").encode()
        is_ours = hmac.compare_digest(state, self.state.encode())
        if request.path != "/callback" or not is_ours:
            text = (
                "The program is not waiting for this sign-in. Start again from there."
            )
            return notice("This sign-in is over", text, status=404)
        self.end(fields)
        again = "To try again, start from the program."
        if self.fields is None or "error" not in self.fields:
            self._settled.wait(OUTCOME_SECONDS)
            if self._problem is not None:
                return notice("You are not signed in", self._problem, again)
            text = "You can close this page and return to the program."
            return notice("You are signed in", text)
        if "error" not in fields:  # Deny, then Back, then Allow.
            text = "The program took your first answer, and stopped waiting."
            return notice("You are not signed in", text, again)
        code = fields["error"]
        why = fill(
            "<h2>{reason}</h2><p>{description}</p><p><code>{code}</code></p>",
            reason=_REASONS.get(code, "The sign-in was refused"),
            description=one_line(fields.get("error_description", ""), 500),
            code=one_line(code, 100),
        )
        return notice("You are not signed in", why, again)


@asynccontextmanager
async def listening(port: int, preferred: int = 0) -> AsyncIterator[Callback]:
    """Listens at `port`. For 0, at `preferred` if that is free, and else at any."""
    callback = Callback()
    try:
        site = await _open(port or preferred, callback)
    except OSError:
        if port:
            message = f"Port {port} is not free for the browser to come back to."
            raise SignInFailed(message) from None
        site = await _open(0, callback)
    callback.uri = f"{site.origin}/callback"
    try:
        yield callback
    finally:
        callback.end()
        callback.settle(_GAVE_UP)
        site.close_after(SHORTEST_LINGER if port else LINGER)
        _sites[site.port] = site
        if callback.fields is not None:
            threading.Timer(SHORTEST_LINGER, lambda: None).start()  # delays an exit


async def _open(port: int, callback: Callback) -> LoopbackSite:
    """Outwaits an earlier sign-in's last page, which this process can cut short."""
    if lingering := _sites.pop(port, None):
        lingering.close_after(0)
    give_up_at = anyio.current_time() + SHORTEST_LINGER + 1
    while True:
        try:
            return LoopbackSite(port, callback.respond)
        except OSError:
            if anyio.current_time() >= give_up_at:
                raise
        await anyio.sleep(PORT_POLL)
