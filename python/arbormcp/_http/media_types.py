"""Reads a `Content-Type`: its media type, and whether that holds JSON or text."""

import re

_JSON = re.compile(r"[^/]+/(x-)?json|.+\+json|application/x-amz-json.*")
_TEXT = re.compile(
    r"text/.+|.+[/+.-](xml|yaml|ndjson|jsonl|json-seq|graphql|javascript|sql|csv|toml)"
    r"|application/(jwt|x-www-form-urlencoded)"
)


def essence(media_type: str) -> str:
    """The type in lower case, without parameters such as its charset."""
    return media_type.partition(";")[0].strip().lower()


def is_json(media_type: str) -> bool:
    return _JSON.fullmatch(essence(media_type)) is not None


def is_text(media_type: str) -> bool:
    return _TEXT.fullmatch(essence(media_type)) is not None
