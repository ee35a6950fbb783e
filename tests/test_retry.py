import time
from email.utils import formatdate
from urllib.error import URLError
from urllib.request import urlopen

import aiohttp
import anyio
import httpx
import httpx2
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from arbormcp._support.failures import parse_retry_after
from arbormcp.retry import Attempt, Backoff, is_retryable, retry
from tests.support.scripted_http import Upstream, answer, cut_short, drop, unused_url


def status_error(status, library=httpx, **headers):
    request = library.Request("GET", "http://api.invalid")
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return library.HTTPStatusError(
        "", request=request, response=library.Response(status, headers=headers)
    )


class Failing:
    def __init__(self, *errors):
        self.errors, self.attempts = errors, []

    async def __call__(self, attempt):
        self.attempts.append(attempt)
        if attempt.number < len(self.errors):
            raise self.errors[attempt.number]
        return "done"


@pytest.fixture
def waits(monkeypatch):
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(anyio, "sleep", sleep)
    return asked


@given(
    st.floats(0, 100),
    st.floats(1, 10),
    st.floats(0, 1e6),
    st.floats(0, 1),
    st.integers(0, 500),
    st.integers(),
)
def test_delay_matches_the_reference(initial, multiplier, cap, jitter, number, seed):
    initial = round(initial, 6)
    delay = Backoff(3, initial, multiplier, cap, jitter, seed).delay(number)
    assert delay == pytest.approx(
        reference_delay(initial, multiplier, cap, jitter, number, seed)
    )
    assert 0 <= delay <= cap


def test_defaults_and_unseeded_jitter():
    assert [Backoff(jitter=0).delay(number) for number in (0, 1, 2, 10**6)] == [
        1,
        2,
        4,
        60,
    ]
    delays = {Backoff().delay(0) for _ in range(50)}
    assert len(delays) > 40 and all(0.75 <= delay <= 1 for delay in delays)


def reference_delay(initial, multiplier, cap, jitter, retry, seed):
    """The Rust backoff, in Python."""
    state = seed
    for _ in range(retry + 1):
        state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    chance = ((state ^ state >> 31) >> 11) / 2**53
    for _ in range(retry):
        initial = min(initial * multiplier, cap)
    return min(initial, cap) * (1 - jitter * chance)


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.mark.parametrize(
    "setting",
    [
        {"max_retries": -1},
        {"max_retries": 1.5},
        {"initial_delay": float("nan")},
        {"initial_delay": "1"},
        {"multiplier": 0.5},
        {"max_delay": float("inf")},
        {"jitter": 2},
        {"seed": "a"},
    ],
)
def test_bad_backoff_names_the_setting(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Backoff(**setting)


def test_is_retryable():
    for library in (httpx, httpx2):
        assert all(
            is_retryable(status_error(status, library))
            for status in (408, 429, 500, 503)
        )
        assert not any(
            is_retryable(status_error(status, library))
            for status in (302, 400, 401, 404)
        )
        assert is_retryable(library.ConnectError("")) and is_retryable(
            library.ReadTimeout("")
        )
        assert not is_retryable(library.UnsupportedProtocol(""))
        assert not is_retryable(library.LocalProtocolError(""))
    assert is_retryable(ConnectionResetError()) and is_retryable(TimeoutError())
    assert not any(
        map(is_retryable, (ValueError(), FileNotFoundError(), KeyboardInterrupt()))
    )


def test_retry_after_forms():
    assert parse_retry_after(" 7 ") == 7
    assert parse_retry_after(
        formatdate(time.time() + 1000, usegmt=True)
    ) == pytest.approx(1000, abs=60)
    assert parse_retry_after("Sun Nov  6 08:49:37 1994") == 0
    for junk in (
        None,
        "",
        "soon",
        "-1",
        "nan",
        "inf",
        "Sun, 06 Nov 99999999999999999999 08:49:37 GMT",
    ):
        assert parse_retry_after(junk) is None


@pytest.mark.anyio
async def test_attempts_follow_the_schedule(waits):
    first, second = ConnectionError(), TimeoutError()
    operation, backoff = Failing(first, second), Backoff(seed=1)
    assert await retry(operation, backoff) == "done"
    assert operation.attempts == [
        Attempt(0, 3, None),
        Attempt(1, 3, first),
        Attempt(2, 3, second),
    ]
    assert waits == [backoff.delay(0), backoff.delay(1)]


@pytest.mark.anyio
async def test_last_error_surfaces_as_itself(waits):
    operation = Failing(*(ConnectionError(number) for number in range(9)))
    with pytest.raises(ConnectionError) as caught:
        await retry(operation)
    assert caught.value is operation.errors[3] and len(waits) == 3


@pytest.mark.anyio
async def test_predicate(waits):
    with pytest.raises(KeyError):
        await retry(Failing(KeyError()))
    assert (
        await retry(
            Failing(KeyError()), retry_if=lambda error: isinstance(error, KeyError)
        )
        == "done"
    )


@pytest.mark.anyio
async def test_retry_after_is_obeyed_within_reason(waits):
    assert (
        await retry(Failing(status_error(429, retry_after="20")), Backoff(max_delay=1))
        == "done"
    )
    with pytest.raises(httpx.HTTPStatusError):
        await retry(Failing(status_error(429, retry_after="3600")))
    assert waits == [20]


@pytest.mark.anyio
async def test_deadline():
    with pytest.raises(ConnectionError):
        await retry(
            Failing(ConnectionError()), Backoff(initial_delay=60, jitter=0), deadline=50
        )
    with pytest.raises(TimeoutError):
        await retry(lambda attempt: anyio.sleep_forever(), deadline=0.01)


@pytest.mark.anyio
@pytest.mark.parametrize("during", ["wait", "attempt"])
async def test_cancellation_is_prompt_and_never_retried(during):
    attempts = []

    async def operation(attempt):
        attempts.append(attempt)
        scope.cancel()
        if during == "wait":
            raise ConnectionError
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await retry(
            operation,
            Backoff(initial_delay=1e4, max_delay=1e4),
            retry_if=lambda error: True,
        )
    assert scope.cancelled_caught and len(attempts) == 1


def with_requests(url):
    response = requests.get(url, timeout=30)
    response.raise_for_status()
    return response.content


def with_urllib(url):
    with urlopen(url, timeout=30) as response:
        return response.read()


def with_aiohttp(url):
    async def get():
        async with aiohttp.request("GET", url, raise_for_status=True) as response:
            return await response.read()

    return anyio.run(get)


@pytest.mark.parametrize("get", [with_requests, with_urllib, with_aiohttp])
def test_the_failures_of_other_libraries(upstream, get):
    def is_retried(url):
        try:
            get(url)
        except Exception as error:
            return is_retryable(error)
        pytest.fail("The request succeeded.")

    for fault in (drop, cut_short, answer(1, 503), answer(1, 403, retry_after=1)):
        upstream.script(fault)
        assert is_retried(upstream.url)
    upstream.script(answer(1, 403))
    assert not is_retried(upstream.url)
    with unused_url() as url:
        assert is_retried(url)
    assert not is_retryable(URLError("unknown url type"))
