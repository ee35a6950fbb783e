"""Truncates a tool's result to `max_tokens`: texts at a line, and lists at an item.

A token is taken for four bytes of UTF-8. A host shows the model the content or the
structured content, so each has the whole budget. Images, audio and blobs are not
read as text, and do not count. It works on the finished result, so it holds for every
source of tools.

Each cut is reported twice: in a last text block for the model, and in `_meta` for
programs. A `Page` is never cut, since the next page would skip the missing items.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from arbormcp._jsonschema import validator
from arbormcp._jsonschema.walk import Path
from arbormcp._schema.encoding import with_plain_floats
from arbormcp._schema.faults import Faults, spell_path
from arbormcp._schema.from_json_schema import shape_from_schema
from arbormcp._schema.shapes import LoadContext
from arbormcp._support.numbers import parse, to_json
from arbormcp._support.pagination import PageInfo
from arbormcp._support.text import BYTES_PER_TOKEN, tokens_in
from arbormcp._wire.errors import ToolError
from arbormcp._wire.messages import Schema, encodable, tool_failure

from .blocks import Wire

META_KEY = "arbormcp/truncated"

# Each round learns how long the notice is, or what the schema does not let be cut.
MAX_TRUNCATION_ROUNDS = 16
# Each level measures what lies below it, so the work grows with the depth.
MAX_TRUNCATION_DEPTH = 12
MAX_OMISSIONS_IN_NOTICE = 3
MAX_OMISSIONS_IN_META = 20
# A cut result is small, and each violation that is missed costs a round.
MAX_CHECKED_PARTS = 400_000
# However small the budget, an error has room to say what to do next.
MIN_ERROR_BYTES = 4_000

_STRUCTURED = "structuredContent"
# What the numbers in a page's `info` may grow by when the pages get smaller.
_PAGE_INFO_SLACK = 16


class Omission(NamedTuple):
    """The list or text at `path` lacks `missing` of its `total` units."""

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
        data = to_json(result)
    if len(data) <= limit:
        return result
    whole: Wire = parse(data)
    size = _size(whole)
    if size <= limit:
        return result

    cut = _truncated(whole, schema, limit)
    if cut is not None:
        if _STRUCTURED in cut:
            cut[_STRUCTURED] = msgspec.Raw(to_json(cut[_STRUCTURED]))  # all its digits
        return {key: with_plain_floats(part) for key, part in cut.items()}
    if whole.get("isError"):
        texts = filter(None, map(_text_of, whole.get("content", ())))
        return fit_error("\n".join(texts), max_tokens)
    raise ToolError(
        f"The tool ran, but its result has about {tokens_in(size)} tokens, over the "
        f"limit of {max_tokens}, and cannot be cut. {_advice(whole, limit)}"
    )


def fit_error(text: str, max_tokens: int) -> bytes | Wire:
    """A failure with this text or, if that is too long, with both of its ends."""
    limit = max(max_tokens * BYTES_PER_TOKEN, MIN_ERROR_BYTES)
    data = encodable(text).encode()
    if len(data) <= limit:
        return tool_failure(text)
    notice = f"\n[Cut to fit. Omitted: the middle of {len(data):,} bytes.]\n"
    half = (limit - len(notice)) // 2
    kept = data[:half] + notice.encode() + data[-half:]
    # A cut may fall inside a character.
    block = {"type": "text", "text": kept.decode(errors="ignore")}
    omission = Omission((), len(data) - 2 * half, len(data), "bytes")
    return _marked({"content": [block], "isError": True}, [omission])


def _truncated(whole: Wire, schema: Schema | None, limit: int) -> Wire | None:
    room = limit
    previous = None
    kept_whole: set[Path] = set()
    for _ in range(MAX_TRUNCATION_ROUNDS):
        if not _can_fit(whole.get(_STRUCTURED), limit, kept_whole):
            return None
        cut, missing = _cut(whole, room, limit, kept_whole)
        if not missing:
            # JSON text may fit once it has lost its indentation.
            return cut if _size(cut) <= limit else None
        forbidden = _forbidden_cuts(whole, cut, schema)
        if forbidden:
            kept_whole |= forbidden
            continue
        notice = _notice(missing)
        cut["content"].append({"type": "text", "text": notice})
        if _size(cut) <= limit:
            return _marked(cut, missing)
        if cut == previous:
            return None  # Less room made no difference.
        previous = cut
        room = min(room - 1, limit - len(notice.encode()))
    return None


def _marked(cut: Wire, missing: list[Omission]) -> Wire:
    """The result with its omissions in `_meta`, after any of a remote server's."""
    meta = dict(cut.get("_meta") or {})
    entries = [
        {"path": list(path), "omitted": count, "total": total, "unit": unit}
        for path, count, total, unit in missing[:MAX_OMISSIONS_IN_META]
    ]
    if isinstance(meta.get(META_KEY), list):
        entries = meta[META_KEY] + entries
    return cut | {"_meta": meta | {META_KEY: entries}}


def _advice(whole: Wire, limit: int) -> str:
    """How to ask for a result that fits."""
    value = whole.get(_STRUCTURED)
    beside = 0
    for block in whole.get("content", ()):
        said = _json_in(_text_of(block) or "")
        if said is None:
            beside += _block_size(block)
        elif value is None:
            value = said
    page = max(_pages(value), key=_json_size, default=None)
    if page is None:
        return (
            "Ask for less: narrow the request with a filter, a range, a smaller limit "
            "or fewer fields."
        )
    room = limit - beside - _PAGE_INFO_SLACK
    room -= _json_size(value) - _json_size(page["items"])
    # By the largest items, so that it fits wherever among these a page starts.
    sizes = sorted((_json_size(item) + 1 for item in page["items"]), reverse=True)
    per_page = sum(total <= room for total in accumulate(sizes))
    if per_page == 0:
        return "Even one of its items is too large. Ask for fewer fields."
    before = (page["info"]["page"] - 1) * page["info"]["per_page"]
    return (
        f"Ask again with per_page={per_page}, "
        f"starting from page={before // per_page + 1}."
    )


def _is_page(value: Any) -> bool:
    """By its form, since the page of a remote server has no class."""
    if not (isinstance(value, dict) and isinstance(value.get("items"), list)):
        return False
    info = value.get("info")
    return isinstance(info, dict) and all(
        type(info.get(name)) is int for name in PageInfo.__struct_fields__
    )


def _pages(value: Any, depth: int = 0) -> Iterator[Wire]:
    if _is_page(value):
        yield value
    elif isinstance(value, dict | list) and depth < MAX_TRUNCATION_DEPTH:
        for part in value.values() if isinstance(value, dict) else value:
            if isinstance(part, dict | list):
                yield from _pages(part, depth + 1)


def _can_fit(value: Any, room: int, kept_whole: Collection[Path]) -> bool:
    """Whether the least that `_shrink` leaves may fit. It stops when out of room.

    So `_shrink` never works through more parts than a result can hold.
    """
    waiting: list[tuple[Path, Any]] = [((), value)]
    while waiting and room >= 0:
        path, part = waiting.pop()
        if len(path) > MAX_TRUNCATION_DEPTH or _is_page(part):
            room -= _json_size(part)
        elif isinstance(part, dict):
            room -= sum(map(len, part)) + len('"":,') * len(part)
            if room >= 0:
                waiting += [((*path, key), item) for key, item in part.items()]
        elif isinstance(part, list):
            kept = part if path in kept_whole else part[:1]
            room -= len(kept) + 1
            waiting += [((*path, at), item) for at, item in enumerate(kept)]
        elif isinstance(part, str) and path not in kept_whole:
            room -= len(part.partition("\n")[0]) + len('""')
        else:
            room -= _json_size(part)
    return room >= 0


def _size(result: Wire) -> int:
    content = sum(map(_block_size, result.get("content", ())))
    if _STRUCTURED in result:
        return max(content, _json_size(result[_STRUCTURED]))
    return content


def _block_size(block: Wire) -> int:
    text = _text_of(block)
    if text is not None:
        return len(text.encode())
    if block.get("type") == "resource_link":
        return _json_size(block)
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
            kept = cut[_STRUCTURED] = _shrink(value, room - beside, kept_whole)
            text = to_json(kept["result"] if is_wrapped else kept)
            others, missing = _cut_blocks(others, room - len(text))
            others.insert(index, _with_text(blocks[index], text.decode()))
            cut["content"] = others
            return cut, [*_omissions(value, kept), *missing]
        cut[_STRUCTURED] = _shrink(value, limit, kept_whole)
        missing += _omissions(value, cut[_STRUCTURED])
    cut["content"], lost = _cut_blocks(blocks, room)
    return cut, missing + lost


def _find_copy(blocks: list[Wire], value: Any) -> tuple[int, bool] | None:
    """Which block repeats the value, and whether it lacks the `result` wrapper."""
    data = to_json(value)
    for index, block in enumerate(blocks):
        text = _text_of(block)
        if text is None:
            continue
        # Our own copies are found without the cost of parsing them.
        if text.encode() == data:
            return index, False
        if b'{"result":%b}' % text.encode() == data:
            return index, True
        try:
            said = parse(text)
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
    if value is not None and _can_fit(value, room, ()):
        kept = _shrink(value, room, ())
        if _json_size(kept) <= room:
            return to_json(kept).decode(), list(_omissions(value, kept))
    if any(_pages(value)):
        return text, []
    lines = _whole_lines(text, room, lambda line: len(line.encode()))
    return lines, list(_omissions(text, lines))


def _json_in(text: str) -> Any:
    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        return parse(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def _forbidden_cuts(whole: Wire, cut: Wire, schema: Schema | None) -> set[Path]:
    """The cuts that lie where the structured content no longer fits its schema."""
    if schema is None or _STRUCTURED not in cut:
        return set()
    # For each path, the last cut at it or beneath it.
    cuts = [one.path for one in _omissions(whole[_STRUCTURED], cut[_STRUCTURED])]
    if not cuts:
        return set()
    nearest = {path[:length]: path for path in cuts for length in range(len(path))}
    nearest |= {path: path for path in cuts}
    # A union does not say which of the cuts beneath it is at fault: each is tried.
    invalid = _invalid_paths(cut[_STRUCTURED], schema)
    return {nearest[path] for path in invalid if path in nearest}


def _invalid_paths(value: Any, schema: Schema) -> Iterator[Path]:
    if validator.is_available():
        with suppress(validator.InvalidSchema):  # A remote server's may be.
            checker = validator.Validator(schema, is_trusted=False)
            yield from (
                one.path for one in checker.violations(value, MAX_CHECKED_PARTS)
            )
        return
    # Without the extra no schema is hand-written, and a shape checks the rest.
    try:
        shape_from_schema(schema, output=True).load(value, LoadContext())
    except Faults as faults:
        yield from (path for path, _ in faults.found)


def _notice(missing: list[Omission]) -> str:
    named = []
    for path, count, total, unit in missing[:MAX_OMISSIONS_IN_NOTICE]:
        where = f" of {spell_path(path)}" if path else ""
        named.append(f"{count} of {total} {unit}{where}")
    if len(missing) > MAX_OMISSIONS_IN_NOTICE:
        named.append("more")
    return f"[Cut to fit. Omitted: {', '.join(named)}. Ask for less.]"


def _json_size(value: Any) -> int:
    """The bytes that it takes as compact JSON."""
    return len(to_json(value))


def _shrink(
    value: Any, room: int, kept_whole: Collection[Path], path: Path = ()
) -> Any:
    """A copy of at most `room` bytes, or one as near to that as cutting gets.

    No list or text is emptied, and none at a path in `kept_whole` is shortened.
    A page stays as it is.
    """
    if len(path) > MAX_TRUNCATION_DEPTH or (room > 0 and _json_size(value) <= room):
        return value
    if _is_page(value):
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
        return _whole_lines(value, room - 2, lambda line: _json_size(line) - 2)
    return value


def _count_that_fits(items: list[Any], room: int) -> int:
    room -= 1  # the opening bracket
    for count, item in enumerate(items):
        room -= _json_size(item) + 1
        if room < 0:
            return count
    return len(items)


def _shrink_parts(
    parts: Any, steps: list[Any], room: int, kept_whole: Collection[Path], path: Path
) -> Any:
    """Shares the room evenly. What a small part does not need goes to the others."""
    smallest = {
        step: _shrink(parts[step], 0, kept_whole, (*path, step)) for step in steps
    }
    if room <= 0:
        for step in steps:
            parts[step] = smallest[step]
        return parts
    sizes = {step: _json_size(parts[step]) for step in steps}
    room -= _json_size(parts) - sum(sizes.values())  # keys and punctuation
    least = {step: _json_size(smallest[step]) for step in steps}
    spare = room - sum(least.values())
    steps.sort(key=lambda step: sizes[step] - least[step])
    for done, step in enumerate(steps):
        share = spare // (len(steps) - done)
        if share <= 0:
            parts[step] = smallest[step]
            continue
        part = _shrink(parts[step], least[step] + share, kept_whole, (*path, step))
        spare -= _json_size(part) - least[step]
        parts[step] = part
    return parts


def _whole_lines(text: str, room: int, measure: Callable[[str], int]) -> str:
    """The leading lines that fit in `room`, and the first in any case."""
    end = 0
    while end < len(text):
        line_end = text.find("\n", end) + 1 or len(text)
        room -= measure(text[end:line_end])
        if room < 0 and end:
            break
        end = line_end
    return text[:end]


def _omissions(whole: Any, cut: Any, path: Path = ()) -> Iterator[Omission]:
    """What `_shrink` took from `whole` to make `cut`."""
    if whole is cut:
        return
    if isinstance(whole, dict):
        for key, part in whole.items():
            yield from _omissions(part, cut[key], (*path, key))
    elif isinstance(whole, list):
        if len(cut) < len(whole):
            yield Omission(path, len(whole) - len(cut), len(whole), "items")
        for index, part in enumerate(cut):
            yield from _omissions(whole[index], part, (*path, index))
    elif isinstance(whole, str) and len(cut) < len(whole):
        total = _line_count(whole)
        yield Omission(path, total - _line_count(cut), total, "lines")


def _line_count(text: str) -> int:
    return text.removesuffix("\n").count("\n") + 1
