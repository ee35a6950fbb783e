"""The framer in plain Python: an oracle for tests and a baseline for benchmarks.

It takes whole input. Bodies are decoded values, where the real framer gives JSON text,
and faults have no message.
"""

import json
import re

from arbormcp._native import BATCH, ERROR, FAULT, NOTIFICATION, REQUEST, RESULT

PARSE_ERROR, INVALID_REQUEST = -32700, -32600
MAX_DEPTH, MAX_BATCH, MAX_ID_DIGITS, MAX_SKIMMED = 128, 1000, 256, 1024
SPACE = b" \t\r\n\f"
HEADER = re.compile(rb"([A-Za-z][A-Za-z0-9-]*)[ \t\r\f]*:[ \t\r\f]*(.*)")
TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*"?|[][{}:,]|[^][{}:,"]+', re.DOTALL)


def refuse_constant(name):
    raise ValueError(name)


lenient_decode = json.JSONDecoder(parse_constant=refuse_constant).decode


def decode(text):
    if (
        "\\ud" in text or "\\uD" in text
    ):  # a lone surrogate, even under a repeated key, fails to encode
        json.dumps(
            json.loads(text, object_pairs_hook=list), ensure_ascii=False
        ).encode()
    return lenient_decode(text)


def fault(code, id=None):
    return FAULT, id, "", code


def is_id(value):
    return isinstance(value, str) or (
        type(value) is int and abs(value) < 10**MAX_ID_DIGITS
    )


def unwrapped(message):
    return message.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\n").removesuffix(b"\r")


def skim(message):
    """The depth of anything like JSON, and the id to answer it with."""

    def value(token):
        try:
            return decode(token.decode()) if len(token) <= MAX_SKIMMED else None
        except ValueError:
            return None

    depth = deepest = 0
    opener, key, token, keys, id = None, None, b"", set(), None
    for part in TOKEN.findall(message):
        if part in (b"{", b"["):
            opener, depth = opener or part, depth + 1
            deepest = max(deepest, depth)
        elif depth > 1:
            depth -= part in (b"}", b"]")
        elif depth == 0:
            continue
        elif part == b":":
            key, token = value(token), b""
            keys.add(key)
        elif part in (b",", b"}", b"]"):
            id, key, token = value(token) if key == "id" else id, None, b""
            if part != b",":
                is_response = "method" not in keys and keys & {"result", "error"}
                return deepest, id if opener == b"{" and is_id(
                    id
                ) and not is_response else None
        else:
            token += part
    return deepest, None


def envelope(message):
    if not isinstance(message, dict):
        return fault(INVALID_REQUEST)
    id, method, params, result, error = map(
        message.get, ("id", "method", "params", "result", "error")
    )
    versioned = message.get("jsonrpc") == "2.0"
    if "method" not in message and ("result" in message or "error" in message):
        if versioned and (id is None or is_id(id)):
            if error is None and "result" in message:
                return RESULT, id, "", result
            if error is not None and result is None:
                return ERROR, id, "", error
        return fault(INVALID_REQUEST)
    if "id" in message and not is_id(id):
        return fault(INVALID_REQUEST)
    if not (versioned and isinstance(method, str)):
        return fault(INVALID_REQUEST, id)
    return (
        NOTIFICATION if id is None else REQUEST,
        id,
        method,
        {} if params is None else params,
    )


def parse(message, max_bytes):
    message = unwrapped(message)
    if len(message) > max_bytes:
        return fault(INVALID_REQUEST, skim(message)[1])
    try:
        text = message.decode()
        if (
            text.count("[") + text.count("{") > MAX_DEPTH
            and skim(message)[0] > MAX_DEPTH
        ):
            return fault(INVALID_REQUEST, skim(message)[1])
        value = decode(text)
    except ValueError:
        return fault(PARSE_ERROR, skim(message)[1])
    if isinstance(value, list) and 1 <= len(value) <= MAX_BATCH:
        return BATCH, None, "", [envelope(member) for member in value]
    return envelope(value)


def frames(stream, max_bytes):
    found, at, in_headers, length = [], 0, False, None
    while at <= len(stream):
        end = stream.find(b"\n", at) + 1 or len(stream) + 1
        whole, at = stream[at:end], end
        fits, line = len(unwrapped(whole)) <= max_bytes, unwrapped(whole).strip(SPACE)
        if fits and (header := HEADER.fullmatch(line)):
            if header[1].lower() == b"content-length":
                length = int(header[2]) if re.fullmatch(rb"\+?\d+", header[2]) else None
            in_headers = True
            continue
        if fits and not line and length is not None:
            body, at = stream[at : at + length], at + length
            found.append(
                parse(body, max_bytes)
                if at <= len(stream)
                else fault(PARSE_ERROR, skim(body)[1])
            )
        else:
            found += [fault(PARSE_ERROR)] if in_headers else []
            found += [parse(whole, max_bytes)] if line or not fits else []
        in_headers, length = False, None
    return [*found, fault(PARSE_ERROR)] if in_headers else found


def lines(messages):
    out = []
    for message in messages:
        for raw in "\u0085\u2028\u2029":
            message = message.replace(raw.encode(), b"\\u%04x" % ord(raw))
        out.append(message.replace(b"\r", b" ").replace(b"\n", b" ") + b"\n")
    return b"".join(out)
