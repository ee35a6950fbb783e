"""Reads the YAML at the top of a SKILL.md, exactly as a host will read it again."""

import json
import re
from typing import Any

from arbormcp._wire.errors import DefinitionError, missing_extra

try:
    from arbormcp._support.yaml_documents import parse_yaml
except ImportError:
    raise DefinitionError(missing_extra("Serving skills", "skills")) from None

MAX_FRONTMATTER = 64 * 1024
MAX_NAME = 64
MAX_DESCRIPTION = 1024

_FENCED = re.compile(r"---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


def read_frontmatter(data: bytes, folder_name: str) -> dict[str, Any]:
    """The frontmatter as JSON data. Raises `ValueError`, which names the fault."""
    try:
        # Hosts get these same bytes, so no other encoding will do.
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("save it as UTF-8.") from None
    fenced = _FENCED.match(text)
    if fenced is None:
        raise ValueError("it must start with YAML between two lines of '---'.")
    frontmatter = _as_json(_parse(fenced[1]))
    if not isinstance(frontmatter, dict):
        raise ValueError("the frontmatter needs 'name:' and 'description:'.")
    _check_name(frontmatter.get("name"), folder_name)
    _check_description(frontmatter.get("description"))
    return frontmatter


def _parse(source: str) -> Any:
    if len(source) > MAX_FRONTMATTER:
        raise ValueError(f"the frontmatter is over {MAX_FRONTMATTER:,} characters.")
    # The empty line stands for the '---', so that errors count the file's lines.
    return parse_yaml("\n" + source, core_schema=True)


def _as_json(value: Any) -> Any:
    text = ""
    try:
        # In pieces, since a few aliases can stand for gigabytes.
        for piece in json.JSONEncoder(allow_nan=False).iterencode(value):
            text += piece
            if len(text) > 16 * MAX_FRONTMATTER:
                raise ValueError("Its aliases make it too large")
    except (TypeError, ValueError) as error:
        raise ValueError(f"the frontmatter cannot be sent as JSON. {error}.") from None
    return json.loads(text)


def _check_name(name: object, folder_name: str) -> None:
    if not isinstance(name, str):
        raise ValueError(f'the frontmatter needs a name as text: name: "{folder_name}"')
    if len(name) > MAX_NAME or not _NAME.fullmatch(name):
        raise ValueError(
            f"the name {name!r} must be up to {MAX_NAME} lowercase letters and "
            "digits, with single hyphens between them."
        )
    if name != folder_name:
        raise ValueError(f"the name {name!r} must be its folder's, {folder_name!r}.")


def _check_description(description: object) -> None:
    if not isinstance(description, str) or not description.strip():
        raise ValueError("the frontmatter needs a description, as text.")
    if len(description) > MAX_DESCRIPTION:
        raise ValueError(
            f"the description has {len(description):,} characters, "
            f"and the limit is {MAX_DESCRIPTION:,}."
        )
