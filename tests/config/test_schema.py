"""The config file's JSON Schema. `python -m tests.config.test_schema` writes it."""

import json
import re
import tomllib

import pytest
from jsonschema import Draft7Validator

from arbormcp._config.layout import json_schema
from tests.support import ROOT

SCHEMA = ROOT / "docs" / "config.schema.json"


def documented_files():
    for page in sorted((ROOT / "docs").rglob("*.md")):
        text = page.read_text(encoding="utf-8")
        for block in re.findall(r"(?ms)^```toml\n(.*?)^```", text):
            if re.search(
                r"(?m)^(servers_from|\[+(servers|keys|plugins|lists)\b)", block
            ):
                yield block
    yield (ROOT / "examples" / "glossary.toml").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def validator():
    return Draft7Validator(json.loads(SCHEMA.read_text(encoding="utf-8")))


def test_it_is_current_and_valid(validator):
    assert validator.schema == json_schema()
    Draft7Validator.check_schema(validator.schema)


def test_it_accepts_the_documented_files(validator):
    files = list(documented_files())
    assert len(files) >= 4
    for text in files:
        validator.validate(tomllib.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        "format = 2",
        "servers.a.exlude = ['x']",
        "servers.a.tools.b.timeout = 0",
        "servers.a.tools.b.annotations.readOnly = true",
        "keys.a.scopes = ['x']",
    ],
)
def test_it_refuses_mistakes(validator, text):
    assert not validator.is_valid(tomllib.loads(text))


if __name__ == "__main__":
    SCHEMA.write_text(json.dumps(json_schema(), indent=2) + "\n", encoding="utf-8")
