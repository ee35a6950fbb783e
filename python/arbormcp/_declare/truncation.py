"""Holds a tool's result to `max_tokens`, cutting text at a line and lists at an item.

A token is taken for four bytes of UTF-8. A host shows the model the content or the
structured content, so each has the whole budget. Images, audio and blobs are not
read as text, and do not count.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from arbormcp._jsonschema import validator
from arbormcp._schema.faults import Faults, spell_path
from arbormcp._schema.from_json_schema import shape_from_schema
from arbormcp._schema.shapes import LoadContext, Schema
from arbormcp._wire.errors import ToolError
from arbormcp._wire.messages import encodable

Wire = dict[str, Any]

BYTES_PER_TOKEN = 4
# Each round learns how long the notice is, or what the schema does not let be cut.
MAX_TRUNCATION_ROUNDS = 16
MAX_NAMED_OMISSIONS = 3
# However small the budget, an error has room to say what to do next.
MIN_ERROR_BYTES = 4_000

_STRUCTURED = "structuredContent"


Path = tuple[str | int, ...]

# Each level measures what lies below it, so the work grows with the depth.
MAX_TRUNCATION_DEPTH = 12


class Omission(NamedTuple):
    """The list or text at `path` lacks the last `missing` of its `total` units."""

    path: Path
    missing: int
    total: int
    unit: str


def fit(result: bytes | Wire, schema: Schema | None, max_tokens: int) -> bytes | Wire:
    """`result` itself if it fits, or else a cut copy that says what it lacks.

    `schema` is the output schema that the caller was given. Raises ToolError if no
    cut is small enough and valid.
    """
    limit = max_tokens * BYTES_PER_TOKEN
    data = result
    if not isinstance(data, bytes):
        data = msgspec.json.encode(result)
    if len(data) <= limit:
        return result
    whole: Wire = msgspec.json.decode(data)
    size = _size(whole)
    if size <= limit:
        return result

    room = limit
    kept_whole: set[Path] = set()
    for _ in range(MAX_TRUNCATION_ROUNDS):
        cut, missing = _cut(whole, room, limit, kept_whole)
        if not missing:
            if _size(cut) <= limit:
                return cut  # JSON text fits once it has lost its indentation.
            break
        forbidden = _forbidden_cuts(whole, cut, schema)
        if forbidden:
            kept_whole |= forbidden
            continue
        notice = _notice(missing)
        cut["content"].append({"type": "text", "text": notice})
        if _size(cut) <= limit:
            return cut
        room = min(room - 1, limit - len(notice.encode()))
    raise ToolError(
        f"The tool ran, but its result has about {-(-size // BYTES_PER_TOKEN)} tokens, "
        f"over the limit of {max_tokens}, and cannot be cut. Ask for less: narrow the "
        "request with a filter, a range, a smaller limit or fewer fields."
    )


def fit_error(text: str, max_tokens: int) -> str:
    """An error's text or, if that is too long, both ends, where causes stand."""
    limit = max(max_tokens * BYTES_PER_TOKEN, MIN_ERROR_BYTES)
    data = encodable(text).encode()
    if len(data) <= limit:
        return text
    notice = f"\n[Cut to fit. Omitted: the middle of {len(data):,} bytes.]\n"
    half = (limit - len(notice)) // 2
    kept = data[:half] + notice.encode() + data[-half:]
    return kept.decode(errors="ignore")  # A cut may fall inside a character.


def _size(result: Wire) -> int:
    content = sum(map(_block_size, result.get("content", ())))
    if _STRUCTURED in result:
        return max(content, json_size(result[_STRUCTURED]))
    return content


def _block_size(block: Wire) -> int:
    text = _text_of(block)
    if text is not None:
        return len(text.encode())
    if block.get("type") == "resource_link":
        return json_size(block)
    return 0


def _text_of(block: Wire) -> str | None:
    text: str | None = block.get("resource", block).get("text")
    return text


def _with_text(block: Wire, text: str) -> Wire:
    if "resource" in block:
        return block | {"resource": block["resource"] | {"text": text}}
    return block | {"text": text}


def _cut(
    whole: Wire, room: int, limit: int, kept_whole: set[Path]
) -> tuple[Wire, list[Omission]]:
    """A copy with as much as may be cut to reach `room`, and what is gone."""
    cut = dict(whole)
    blocks = list(whole.get("content", ()))
    missing: list[Omission] = []
    if _STRUCTURED in whole:
        value = whole[_STRUCTURED]
        copy = _find_copy(blocks, value)
        if copy is not None:
            # The two must say the same, so they are cut as one.
            index, is_wrapped = copy
            others = blocks[:index] + blocks[index + 1 :]
            beside = min(sum(map(_block_size, others)), room // 2)
            kept = cut[_STRUCTURED] = shrink(value, room - beside, kept_whole)
            text = msgspec.json.encode(kept["result"] if is_wrapped else kept)
            others, missing = _cut_blocks(others, room - len(text))
            others.insert(index, _with_text(blocks[index], text.decode()))
            cut["content"] = others
            return cut, [*omissions(value, kept), *missing]
        cut[_STRUCTURED] = shrink(value, limit, kept_whole)
        missing += omissions(value, cut[_STRUCTURED])
    cut["content"], lost = _cut_blocks(blocks, room)
    return cut, missing + lost


def _find_copy(blocks: list[Wire], value: Any) -> tuple[int, bool] | None:
    """Which block repeats the value, and whether it lacks the `result` wrapper."""
    for index, block in enumerate(blocks):
        text = _text_of(block)
        if text is None:
            continue
        try:
            said = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            continue
        if said == value:
            return index, False
        if {"result": said} == value:
            return index, True
    return None


def _cut_blocks(blocks: list[Wire], room: int) -> tuple[list[Wire], list[Omission]]:
    """The leading blocks and lines that fit, with every block that does not count."""
    kept = []
    missing: list[Omission] = []
    dropped: list[Wire] = []
    for block in blocks:
        size = _block_size(block)
        if size == 0 or (size <= room and not (missing or dropped)):
            kept.append(block)
            room -= size
            continue
        text = _text_of(block)
        if text is not None and not (missing or dropped):
            text, missing = _cut_text(text, room)
            size = len(text.encode())
            if size <= room:
                kept.append(_with_text(block, text))
                room -= size
                continue
        dropped.append(block)
    if not dropped:
        return kept, missing
    if not any(map(_block_size, kept)):
        return blocks, []  # A notice alone would be no answer.
    return kept, [*missing, Omission((), len(dropped), len(blocks), "content blocks")]


def _cut_text(text: str, room: int) -> tuple[str, list[Omission]]:
    """JSON stays JSON if it can. What has no line that fits comes back whole."""
    value = _json_in(text)
    if value is not None:
        kept = shrink(value, room, set())
        if json_size(kept) <= room:
            return msgspec.json.encode(kept).decode(), list(omissions(value, kept))
    lines = whole_lines(text, room, lambda line: len(line.encode()))
    return lines, list(omissions(text, lines))


def _json_in(text: str) -> Any:
    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def _forbidden_cuts(whole: Wire, cut: Wire, schema: Schema | None) -> set[Path]:
    """The cuts that lie where the structured content no longer fits its schema."""
    if schema is None or _STRUCTURED not in cut:
        return set()
    cuts = [one.path for one in omissions(whole[_STRUCTURED], cut[_STRUCTURED])]
    forbidden = set()
    for fault in _invalid_paths(cut[_STRUCTURED], schema):
        beneath = [path for path in cuts if path[: len(fault)] == fault]
        if fault in beneath:
            forbidden.add(fault)
        else:
            forbidden.update(beneath[-1:])  # A union does not say which: try each.
    return forbidden


def _invalid_paths(value: Any, schema: Schema) -> Iterator[Path]:
    if validator.is_available():
        with suppress(validator.InvalidSchema):  # A remote server's may be.
            checker = validator.Validator(schema, is_trusted=False)
            yield from (one.path for one in checker.violations(value))
        return
    # Without the extra no schema is hand-written, and an outline knows the rest.
    try:
        shape_from_schema(schema, output=True).load(value, LoadContext())
    except Faults as faults:
        yield from (path for path, _ in faults.found)


def _notice(missing: list[Omission]) -> str:
    named = []
    for path, count, total, unit in missing[:MAX_NAMED_OMISSIONS]:
        where = f" of {spell_path(path)}" if path else ""
        named.append(f"{count} of {total} {unit}{where}")
    if len(missing) > MAX_NAMED_OMISSIONS:
        named.append("more")
    return f"[Cut to fit. Omitted: {', '.join(named)}. Ask for less.]"


def json_size(value: Any) -> int:
    """The bytes that it takes as compact JSON."""
    return len(msgspec.json.encode(value))


def shrink(value: Any, room: int, kept_whole: Collection[Path], path: Path = ()) -> Any:
    """A copy of at most `room` bytes, or one as near to that as cutting gets.

    No list or text is emptied, and none at a path in `kept_whole` is shortened.
    """
    if len(path) > MAX_TRUNCATION_DEPTH or (room > 0 and json_size(value) <= room):
        return value
    if isinstance(value, dict):
        return _shrink_parts(dict(value), list(value), room, kept_whole, path)
    if isinstance(value, list):
        if path not in kept_whole:
            value = value[: max(1, _count_that_fits(value, room))]
        steps = list(range(len(value)))
        return _shrink_parts(list(value), steps, room, kept_whole, path)
    if isinstance(value, str) and path not in kept_whole:
        # Only the whole text stands in quotes.
        return whole_lines(value, room - 2, lambda line: json_size(line) - 2)
    return value


def _count_that_fits(items: list[Any], room: int) -> int:
    room -= 1  # the opening bracket
    for count, item in enumerate(items):
        room -= json_size(item) + 1
        if room < 0:
            return count
    return len(items)


def _shrink_parts(
    parts: Any, steps: list[Any], room: int, kept_whole: Collection[Path], path: Path
) -> Any:
    """Shares the room evenly. What a small part does not need goes to the others."""
    sizes = {step: json_size(parts[step]) for step in steps}
    room -= json_size(parts) - sum(sizes.values())  # keys and punctuation
    smallest = {
        step: shrink(parts[step], 0, kept_whole, (*path, step)) for step in steps
    }
    least = {step: json_size(smallest[step]) for step in steps}
    spare = room - sum(least.values())
    steps.sort(key=lambda step: sizes[step] - least[step])
    for done, step in enumerate(steps):
        share = spare // (len(steps) - done)
        if share <= 0:
            parts[step] = smallest[step]
            continue
        part = shrink(parts[step], least[step] + share, kept_whole, (*path, step))
        spare -= json_size(part) - least[step]
        parts[step] = part
    return parts


def whole_lines(text: str, room: int, measure: Callable[[str], int]) -> str:
    """The leading lines that fit in `room`, and the first in any case."""
    end = 0
    while end < len(text):
        line_end = text.find("\n", end) + 1 or len(text)
        room -= measure(text[end:line_end])
        if room < 0 and end:
            break
        end = line_end
    return text[:end]


def omissions(whole: Any, cut: Any, path: Path = ()) -> Iterator[Omission]:
    """What `shrink` took from `whole` to make `cut`."""
    if whole is cut:
        return
    if isinstance(whole, dict):
        for key, part in whole.items():
            yield from omissions(part, cut[key], (*path, key))
    elif isinstance(whole, list):
        if len(cut) < len(whole):
            yield Omission(path, len(whole) - len(cut), len(whole), "items")
        for index, part in enumerate(cut):
            yield from omissions(whole[index], part, (*path, index))
    elif isinstance(whole, str) and len(cut) < len(whole):
        total = _line_count(whole)
        yield Omission(path, total - _line_count(cut), total, "lines")


def _line_count(text: str) -> int:
    return text.removesuffix("\n").count("\n") + 1
