"""Turns a folder of skills into resources, one for each file."""

import hashlib
import mimetypes
import os
from collections.abc import Collection
from functools import cache
from typing import Any
from urllib.parse import quote

from msgspec.json import encode
from msgspec.structs import asdict

from arbormcp._declare.builders import build_resource

from .extension import SkillFile
from .folder import MANIFEST, Location, Skill, read_skills

# The keys, MIME type and cache hints around a file's URI and content.
_ENVELOPE = 256

# What Python's table lacks in some of the versions that we support.
_MIME_TYPES = {
    ".md": "text/markdown",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
    ".toml": "application/toml",
    ".webp": "image/webp",
}


def build_skills(
    directory: str | os.PathLike[str], scopes: Collection[str]
) -> list[SkillFile]:
    """The definitions of every skill in `directory`. Raises `DefinitionError`."""
    skills = read_skills(directory)
    contents: dict[Location, bytes] = {}
    entries: dict[Location, dict[str, Any]] = {}
    for skill in skills:
        contents.update(skill.files)
        entries[*skill.location, MANIFEST] = _entry(skill)
    return [
        _file(location, data, entries.get(location), scopes)
        for location, data in contents.items()
    ]


def _uri(location: Location) -> str:
    return "skill://" + "/".join(quote(os.fsencode(name)) for name in location)


def _entry(skill: Skill) -> dict[str, Any]:
    resources = [
        {
            "uri": _uri(location),
            "digest": "sha256:" + hashlib.sha256(data).hexdigest(),
            "size": len(data),
        }
        for location, data in skill.files.items()
    ]
    return {
        "uri": _uri((*skill.location, MANIFEST)),
        "frontmatter": skill.frontmatter,
        "resources": resources,
    }


def _file(
    location: Location,
    data: bytes,
    entry: dict[str, Any] | None,
    scopes: Collection[str],
) -> SkillFile:
    content = _text_or_bytes(data)

    async def read() -> Any:
        return content

    read.__qualname__ = "skills()"  # So that errors name the call.
    options = {
        "name": os.fsencode(location[-1]).decode(errors="replace"),
        "mime_type": _mime_type(location[-1], content),
        "scopes": scopes,
    }
    if entry is not None:
        options["name"] = entry["frontmatter"]["name"]
        options["description"] = entry["frontmatter"]["description"]
    resource = build_resource(_uri(location), read, options, None)
    sent = len(encode([resource.uri, content])) + _ENVELOPE
    return SkillFile(**asdict(resource), entry=entry, sent=sent)


def _text_or_bytes(data: bytes) -> str | bytes:
    """Text must encode back to the bytes of the digest, so a BOM stays in it."""
    if b"\0" in data:
        return data
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _mime_type(name: str, content: str | bytes) -> str:
    suffix = os.path.splitext(name)[1].lower()
    if suffix in _known_types():
        return _known_types()[suffix]
    if isinstance(content, str):
        return "text/plain"
    return "application/octet-stream"


@cache
def _known_types() -> dict[str, str]:
    """Python's own table and not the system's, so that every machine answers alike."""
    return mimetypes.MimeTypes().types_map[True] | _MIME_TYPES
