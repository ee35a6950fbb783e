import ast
import copy
import json
import re
from collections import OrderedDict, namedtuple
from dataclasses import dataclass, field
from urllib.parse import quote

import httpx
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arbormcp import _native
from arbormcp._log import redaction
from arbormcp.logging import add_secret, add_secret_key, get_logger, redact
from tests.log import reference
from tests.log.reference import MASK
from tests.support import ROOT

SECRET_KEYS = """
    password apiKey X-Api-Key API_KEY_2 client_secret Authorization
    Proxy-Authorization Cookie Set-Cookie accessToken refresh_token PRIVATE-TOKEN
    db.password password_hash AWS_SECRET_ACCESS_KEY privateKey credentials
    Mcp-Session-Id auth MCP_STATE_KEY api.key STRIPE_KEY SMTP_PASS SecretString
    client_assertion
"""
PLAIN_KEYS = """
    max_tokens token_count author progressToken nextPageToken token_type key
    secretary bypass sort_key first_pass cache.key
"""


@pytest.mark.parametrize("key", SECRET_KEYS.split())
def test_secret_keys_at_any_depth_and_in_text(key):
    assert redact({"a": [{"b": {key: {"c": 1}}}]}) == {"a": [{"b": {key: MASK}}]}
    for text in (
        f"{key}=s3 ",
        f"{key}: s3",
        json.dumps({key: "x s3"}),
        json.dumps(json.dumps({key: 'x"s3'})),
    ):
        assert "s3" not in redact(text)


@pytest.mark.parametrize("key", PLAIN_KEYS.split())
def test_ordinary_keys_stay_readable(key):
    assert redact({key: 5, "text": f"{key}=5"}) == {key: 5, "text": f"{key}=5"}


@pytest.mark.parametrize(
    "marked",
    [
        "sent Bearer «my-token» twice",
        "sent basic «dXNlcjpwYXNz==».",
        "Authorization: «Bearer abc» failed for bob",
        'Authorization: «Digest user="a", response="b"»\nHost: x',
        "Cookie: «a=1; b=2»\r\nHost: x",
        "postgres://app:«hunter2»@db/main",
        "redis://:«p@ss»@cache:6379 and mysql://root:«a/b#c»@db",
        "https://«a1b2c3»@git.example/repo",
        "GET /x?page=2&api_key=«a%20b»&sig=«c»&sort=name HTTP/1.1",
        "next=https%3A%2F%2Fx%3Ftoken%3D«abc»",
        "Config(user='a', password='«it\\'s me»', port=1)",
        "f(password=«a&b,c»), n=1",
        '{"credentials": «{"id": "}", "n": [1]}», "n": 2}',
        "[(b'Set-Cookie', b'«id=1»'), (b'Vary', b'x')]",
        "psql --password «abc» --host db ['--token', '«abc»']",
        "user[password]=«abc»\nenv['API_KEY'] = '«abc»'",
        "got «eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln».",
        "a «-----BEGIN RSA PRIVATE KEY-----\nMIIB\n-----END RSA PRIVATE KEY-----» b",
        "a «-----BEGIN PRIVATE KEY-----\nMIIB cut short»",
        f"«ghp_{'a' * 36}» line\\n«sk-proj-{'b' * 20}» «AKIA{'C' * 16}»",
        "bad API key: «abc» in {'Access Key': '«a b»'}, primary key: 7",
        "<user>bob</user><password>«a b»</password> usage: login <token> <host>",
        "hf_hub_download_with_retry npm_config_registry_url "
        f"ASIA-PACIFIC-REGION-NORTH «hf_{'a' * 34}»",
        "`get_token`: Give it a docstring. `auth=` takes a key. Remove `auth=`.",
        "{'token': «abc», 'password': «the quick fox», 'n': 1} token: «the» rest",
        "password: «the» ",
        "db:\n  password: «the quick, brown fox»\n  host: db",
        "DB_PASS=«it is a long one»\r\nA=1, passphrase = «You can't guess.»",
        "user=ada password=«to be or not» port=1; client_secret: «no no», db.port: 1",
        '{"password": "«the rest»"} {"log": "pwd: «all of it»"} GET /?pwd=«a» HTTP/1.1',
        "a Bearer token is required; basic rate-limiting applies",
        "https://example.com:8080/users/@me?email=a@b.c http://[::1]/a@b",
        "task-queue-of-a-long-name if token == other: exit code=1",
        "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----",
        "curl -u ada:«hunter2» https://api.example/v1",
        "curl -uada:«a» -sSu ada:«b» -fsuada:«c» -U ada:«d» -E me.pem:«e» x",
        "curl --user ada:«a» --user=ada@x.example:«b:c» --proxy-user ada:«d» x",
        "curl -u 'ada:«a b»' --user=\"ada:«a b»\" -u \\\n  ada:«1234» x",
        "curl --oauth2-bearer «abc» ['curl', '-u', 'ada:«a b»', 'x']",
        '{"command": "curl -u ada:«abc»", "n": 1}',
        "failed with -u ada:«hunter2» and --user ada:«hunter2»",
        "docker run -u 1000:1000 --user app:app x; date -u +%H; git push -u origin a:b",
        "pip install -U git+https://x.example/a; redis-cli -u redis://:«abc»@db",
        '[{"name": "DB_PASSWORD", "value": "«a b»"}, {"name": "USER", "value": "a"}]',
        '[{"value": "«a»", "name": "API_KEY"}, {"value": "b", "name": "HOST"}]',
        "- name: USER\n  value: ada\n- name: DB_PASSWORD\n  value: «abc»\n",
        "Var(name='token', value='«a»') ParameterKey=DbPassword,ParameterValue=«b»",
        '[{"name": "password", "type": "string"}, {"value": 3}]',
    ],
)
def test_exactly_the_marked_text_is_masked(marked):
    parts = marked.replace("»", "«").split("«")
    expected = MASK.join(parts[::2])
    assert redact("".join(parts)) == expected
    assert redact(expected) == expected


def messages_in(node):
    """Each string below `node`, as its literal parts with `None` between them."""
    if isinstance(node, ast.JoinedStr):
        yield [
            getattr(part, "value", None) if isinstance(part, ast.Constant) else None
            for part in node.values
        ]
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield [node.value]
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from messages_in(child)


def test_our_own_messages_stay_whole():
    """To mend one, put the name that precedes the mask in backticks."""
    eaten, count = [], 0
    for path in (ROOT / "python").rglob("*.py"):
        for parts in messages_in(ast.parse(path.read_text("utf-8"))):
            text = "".join(part or "x" for part in parts)
            if len(re.findall(r"[a-z]+ ", text)) < 3:
                continue
            count += 1
            if path.parent.name == "_config":  # All pass through `naming_file`.
                text = redaction.quote_secret_names(text)
            if redact(text) != text:
                eaten.append(f"{path.name}: {redact(text)}")
    assert count > 500
    assert not eaten, "\n".join(eaten)


def test_a_registered_value_is_masked_even_inside_a_word():
    add_secret("secret")
    assert redact("mysql -psecret secretsalt") == f"mysql -p{MASK} {MASK}salt"


def test_a_command_given_as_a_list():
    command = [
        "psql",
        "--password",
        "a b",
        "--token=c",
        "db",
        "password",
        "--host",
        "h",
    ]
    assert redact(command) == [
        "psql",
        "--password",
        MASK,
        f"--token={MASK}",
        *command[4:],
    ]


@pytest.mark.parametrize(
    "command",
    [
        ["curl", "-u", "ada:a s3"],
        ["/usr/bin/curl", "-sSu", "ada:s3", "x"],
        ["curl", "-uada:a s3"],
        ("curl", "--user=ada:s3"),
        ["--proxy-user", "ada:s3"],
        ["curl", "-u", "s3_as_the_user:"],
        "curl -u s3_as_the_user: x",
        "curl -u ada:'a s3' x",
        json.dumps('curl -u "ada:a s3" -u ada:"a s3" x'),
    ],
)
def test_a_login_in_a_command(command):
    assert "s3" not in str(redact(command))
    assert MASK in str(redact(command))


@pytest.mark.parametrize(
    ("name", "value"),
    [("name", "value"), ("Key", "Value"), ("ParameterKey", "ParameterValue")],
)
def test_a_pair_of_a_name_and_a_value(name, value):
    pairs = [{value: "s3", name: "DB_PASSWORD"}, {name: "HOST", value: "db"}]
    clean = [{value: MASK, name: "DB_PASSWORD"}, pairs[1]]
    assert redact({"env": pairs}) == {"env": clean}
    assert redact(json.dumps(pairs)) == json.dumps(clean)
    assert redact(json.dumps(json.dumps(pairs))) == json.dumps(json.dumps(clean))


class Account(pydantic.BaseModel):
    api_key: int
    age: int = 0
    passwords: list[int] = []
    model_config = {"extra": "forbid"}


@pytest.mark.parametrize(
    "given",
    [
        {"api_key": "s3cret"},
        {"api_key": 1, "stripe_key": "s3cret"},
        {"api_key": "a s3cret's " * 20},
        {"api_key": 1, "passwords": ["s3cret"]},
        {"password": "a" * 100 + "s3cret"},
    ],
)
def test_the_input_that_pydantic_quotes(given, caplog):
    with pytest.raises(pydantic.ValidationError) as caught:
        Account(**{"age": "old", **given})
    error = caught.value
    assert "s3cret" in str(error)
    get_logger("test").error("Bad: %s", error, exc_info=error, errors=error.errors())
    assert "s3cret" not in caplog.text + redact(json.dumps(str(error)))
    assert "s3cret" not in redact(error.json())
    assert "age\n" in redact(str(error)) and "input_type=str" in caplog.text


def test_held_secrets_last_as_long_as_any_holder():
    with redaction.holding_secrets(["shared-x", None]):
        for number in range(redaction.MAX_REGISTERED + 6):
            with redaction.holding_secrets([f"run-{number}-x", b"shared-x"]):
                assert redact(f"run-{number}-x") == MASK
        assert redact("shared-x run-0-x") == f"{MASK} run-0-x"
    assert redact("shared-x") == "shared-x"
    with pytest.raises(OSError), redaction.holding_secrets(["failed-x"]):
        raise OSError
    assert redact("failed-x") == MASK


def test_a_new_secret_does_not_rebuild_the_redactor():
    redaction.touch_secrets(["recent-x"])
    redactor = redaction.known.redactor
    add_secret("added/x")
    with redaction.holding_secrets(["held/x", "recent-x", "added/x"]):
        assert redact("held%2Fx") == MASK
    assert redact("held/x recent-x added%2Fx") == f"held/x {MASK} {MASK}"
    assert redaction.known.redactor is redactor


def test_a_held_secret_outlasts_a_rebuild_and_its_turn_as_a_recent_one(monkeypatch):
    monkeypatch.setattr(redaction, "MAX_RECENT", 1)
    with redaction.holding_secrets(["held-x"]):
        add_secret_key("pin")
        redaction.touch_secrets(["held-x", "later-x"])
        assert redact("held-x") == MASK
    assert redact("held-x") == "held-x"


def test_each_new_token_is_masked_in_its_spellings():
    for number in range(300):
        token = f"{number}+user/token="
        redaction.touch_secrets([token])
        for text in (token, quote(token), quote(token, safe="")):
            assert redact(text) == MASK


def test_the_tokens_of_thousands_of_callers_are_masked_at_once():
    tokens = [f"{'t' * (number % 40)}:{number}@example" for number in range(5000)]
    redaction.touch_secrets(tokens)
    add_secret("a-new-redactor")
    assert redact(" ".join(tokens[::7])).split() == [MASK] * len(tokens[::7])


def test_long_tokens_are_bounded_by_their_size():
    count = redaction.MAX_RECENT_CHARACTERS // 16_000
    tokens = [f"{number:x>16000}" for number in range(count + 1)]
    redaction.touch_secrets(tokens)
    assert [redact(token) == MASK for token in tokens[:2]] == [False, True]


def test_a_text_made_to_resemble_a_token_is_masked_and_not_searched():
    redaction.touch_secrets(["a" * 8000 + "b" + "a" * 8000])
    assert redact("a" * 2_000_000) == MASK


def test_registered_value_in_each_spelling():
    secret = 'p@ss "wörd"/1'
    add_secret(f" {secret}\n")
    for text in (
        secret,
        quote(secret, safe=""),
        json.dumps(secret),
        repr(secret.encode()),
        secret.encode(),
    ):
        assert str(redact(text)).strip("b'\"") == MASK


@pytest.mark.parametrize("value", [None, "", " ", "a", b"", "short"])
def test_short_values_are_ignored(value):
    add_secret(value)
    assert redact("a short text") == "a short text"


def test_registered_key():
    add_secret_key("Card-PIN")
    assert redact({"cardPin": 1, "note": "my_card_pin=1"}) == {
        "cardPin": MASK,
        "note": f"my_card_pin={MASK}",
    }
    with pytest.raises(ValueError, match="letter"):
        add_secret_key("-")


def test_registry_is_bounded_and_forgets_no_registered_secret():
    for number in range(redaction.MAX_REGISTERED):
        add_secret(f"pinned-{number}-x")
    with pytest.raises(ValueError, match="At most"):
        add_secret("one-too-many")
    with pytest.raises(ValueError, match="at most"):
        add_secret("x" * 20_000)
    for number in range(redaction.MAX_RECENT):
        redaction.touch_secrets([f"user-{number}-x", "shared-x"])
    assert (
        redact("pinned-0-x shared-x user-1-x user-0-x")
        == f"{MASK} {MASK} {MASK} user-0-x"
    )


def test_records_and_mappings():
    @dataclass
    class Data:
        user: str
        password: str
        hidden: str = field(repr=False, default="x")

    class Struct(msgspec.Struct):
        user: str
        password: str

    class Model(pydantic.BaseModel):
        user: str
        password: str

    for kind in (Data, Struct, Model, OrderedDict, namedtuple("Pair", "user password")):
        assert redact(kind(user="a", password="b")) == {"user": "a", "password": MASK}
    assert redact(httpx.Headers({"X-Api-Key": "b"})) == {"x-api-key": MASK}
    assert redact([(b"cookie", b"b")]) == [(b"cookie", MASK)]


def test_cycles_depth_and_odd_objects():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    loop = {"n": 1}
    loop["self"] = loop
    assert redact([loop, loop, 0]) == [{"n": 1, "self": "[CYCLE]"}] * 2 + [0]
    assert redact(Broken()) == "<unprintable Broken>"
    assert redact({frozenset([1]): ValueError("token=a")}) == {
        "[1]": f"ValueError('token={MASK}')"
    }
    assert redact("\ud800 token=a").endswith(f" token={MASK}")
    deep = wide = []
    for _ in range(1000):
        deep = [deep]
    for _ in range(40):
        wide = [wide, wide, wide]
    assert "[TRUNCATED]" in str(redact(deep))
    assert redact(wide)[-1] == "[TRUNCATED]"


@pytest.mark.parametrize(
    "unit",
    [
        "a://b:c/",
        "eyJ",
        "pwd=&a",
        "pwd: a ",
        "pwd=)",
        "basic a.",
        "-----BEGIN A",
        "a'",
        "pwd='",
        "a ",
        "a.key=",
        "<a>",
        "-u a:a,",
        "curl -u a/",
        "value=[ name=x ",
    ],
)
def test_repetition_is_no_harder_than_other_text(unit):
    # Quadratic time would outlast the suite's time limit.
    assert redact(unit * 400_000 + "\n\"' token=s3").count("s3") == 0


FRAGMENTS = [
    *"""token password Cookie authorization pageToken key pin auth --pwd Bearer basic
    tokens b n user 12 é Abc123 abcdef eyJa .b sk- 0123456789abcdef https ://
    a://u: @ / ? # & = == => : :: , ; . - ' " \\ \\" \\n
    \\\\\\" ( (' (b' ) [ ] { } %3D %20 token= pwd: -----BEGIN -----END -----
    the `, is api _KEY hf_ <pwd> </ < >""".split(),  # noqa: SIM905
    *(" ", " ", "\t", "\n", " PRIVATE KEY", "Bearer ", "Basic ", "', '"),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join) | st.text(
    max_size=20
)
values = st.recursive(
    texts | st.sampled_from(FRAGMENTS) | st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(texts, inner)
    ),
    max_leaves=8,
)
EXTRAS = (["PIN"], ["abcdef", "def012", "é@"])


@settings(max_examples=100)
@given(st.randoms(use_true_random=True))
def test_text_matches_the_reference(random):
    native, oracle = _native.Redactor(*EXTRAS, repr), reference.Redactor(*EXTRAS)
    for _ in range(300):
        text = "".join(random.choices(FRAGMENTS, k=random.randrange(25)))
        assert native.redact(text) == oracle.redact(text), text


@given(values)
def test_structures_match_the_reference_and_are_not_changed(value):
    before = copy.deepcopy(value)
    assert _native.Redactor(*EXTRAS, repr).redact(value) == reference.Redactor(
        *EXTRAS
    ).redact(value)
    assert value == before


@given(st.text())
def test_a_secret_in_json_is_masked_whatever_it_holds(secret):
    once = json.dumps({"password": f"x{secret}", "n": 1})
    expected = json.dumps({"password": MASK, "n": 1})
    assert redact(once) == expected
    assert redact(json.dumps(once)) == json.dumps(expected)
