"""The contract file: a server's listing, with a format version.

It is the output of `arbormcp list --json`, sorted, with `format` and `seenFromInside`.
That says whether it was made from a local target. Only then does an entry have its
`scopes` and `aliases`, and what is declared but not listed the mark `hidden`.
"""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from arbormcp._support.documents import naming_file, parse_json, read_text
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import Error
from arbormcp._wire.listings import LISTINGS, ListMethod
from arbormcp._wire.messages import Json

FORMAT = 1
# The lists of a contract, in the order of its file.
SECTIONS = [LISTINGS[kind] for kind in ("tool", "resource", "template", "prompt")]
MAX_CONTRACT_BYTES = 256 * MIB

_UNLISTED = ("scopes", "hidden", "aliases")


class _Entry(Struct, kw_only=True):
    description: str | None = None
    scopes: tuple[str, ...] = ()
    hidden: bool = False


class _Tool(_Entry, rename="camel"):
    name: str
    input_schema: Json
    annotations: Json | None = None
    execution: Json | None = None
    aliases: tuple[str, ...] = ()


class _Resource(_Entry):
    uri: str


class _Template(_Entry, rename="camel"):
    uri_template: str


class _Argument(Struct):
    name: str


class _Prompt(_Entry):
    name: str
    arguments: list[_Argument] | None = None


class _Contract(Struct, rename="camel"):
    """The members that comparing relies on. Others are kept, and not checked."""

    server: Json
    tools: list[_Tool]
    resources: list[_Resource]
    resource_templates: list[_Template]
    prompts: list[_Prompt]
    instructions: str | None = None


def contract_of(listing: Json, *, seen_from_inside: bool) -> Json:
    """The listing as a contract, sorted so that versions of the file diff well.

    Raises `ValueError` if the listing is not what MCP describes.
    """
    _check_shape(listing)
    contract = {"format": FORMAT, "seenFromInside": seen_from_inside, **listing}
    for section in SECTIONS:
        entries = listing[section.member]
        contract[section.member] = sorted(entries, key=lambda one: one[section.key])
    return contract


def as_listed(entry: Json) -> Json:
    """An entry without the members that only a contract has."""
    return {key: entry[key] for key in entry if key not in _UNLISTED}


def noun(section: ListMethod) -> str:
    """What people call an entry of this list."""
    return "resource template" if section.kind == "template" else section.kind


def read_contract(path: Path) -> Json:
    """Raises `Error` if the file is no contract, or one of a later format."""
    with naming_file(path):
        text = read_text(path, MAX_CONTRACT_BYTES)
    try:
        document = parse_json(text)
        if not (isinstance(document, dict) and type(document.get("format")) is int):
            raise ValueError('It has no "format" number.')
        if document["format"] != FORMAT:
            raise Error(
                f"{path} has format {document['format']}, and this arbormcp reads "
                f"format {FORMAT}. Upgrade arbormcp."
            )
        _check_shape(document)
    except ValueError as error:
        raise Error(
            f"{path} is not a contract, as `arbormcp check --save` writes. {error}"
        ) from None
    return document


def require_replaceable(path: Path) -> None:
    """Raises `Error` if saving here would destroy something other than a contract."""
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise Error(f"{path} is not a file. Name one, such as contract.json.")
    if os.path.getsize(path) == 0:
        return
    try:
        read_contract(path)
    except Error as error:
        raise Error(f"{error} To save over it, delete it first.") from None


def write_contract(path: Path, contract: Json) -> None:
    """Replace the file whole or not at all. Raises `Error`."""
    text = json.dumps(contract, indent=2, ensure_ascii=False) + "\n"
    data = text.encode(errors="backslashreplace")
    if len(data) > MAX_CONTRACT_BYTES:
        raise Error(f"A contract may have at most {MAX_CONTRACT_BYTES // MIB} MiB.")
    final = path.resolve()
    draft = final.with_name(f".{final.name}.{os.getpid()}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from None


def _check_shape(document: Any) -> None:
    try:
        msgspec.convert(document, _Contract)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}.") from None
