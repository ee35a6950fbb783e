"""The Rust redactor in Python: an oracle, and a baseline for benchmarks.

It leaves out the rules for logins, pairs and pydantic, which are tested by example.
"""

import re
from functools import lru_cache
from string import ascii_letters, digits

MASK = "[REDACTED]"

ENDINGS = """
    secret secrets token credential credentials authorization cookie cookies
    signature sessionid jwt pwd accesskey accountkey appkey authkey encryptionkey
    licensekey masterkey sessionkey signingkey statekey subscriptionkey accesstokens
    apitokens authtokens refreshtokens authheader clientassertion secretstring
    secretvalue tokenvalue codeverifier
"""
PARTS = "password passwd passphrase apikey privatekey secretkey"
WHOLE = "auth xauth basicauth pass dbpass bearer"
HARMLESS = "progresstoken pagetoken nexttoken continuationtoken"
PREFIXES = """
    sk- sk_live_ sk_test_ rk_live_ rk_test_ whsec_ ghp_ gho_ ghu_ ghs_ ghr_
    github_pat_ glpat- xoxa- xoxb- xoxp- xoxs- xapp- AKIA AIza pypi- shpat_ GOCSPX-
"""
COMMON_PREFIXES = "ASIA hf_ npm_ gsk_ xai-"
PROSE = """
    tokens authentication authorization credential credentials header scheme
    resource_metadata access
"""
PLACEHOLDERS = ".", "...", "...).", ").", "`", "`."


def either(words):
    return f"(?:{'|'.join(words.split())})"


def pattern(source):
    return re.compile(source, re.ASCII | re.DOTALL)


SECRET_KEY = pattern(rf"{either(ENDINGS)}\d*\Z|{either(PARTS)}|\A{either(WHOLE)}\d*\Z")
HARMLESS_KEY = pattern(rf"{either(HARMLESS)}\d*\Z")
PUNCTUATION = pattern(r"[^A-Za-z0-9\x80-\U0010ffff]+")

# Runs of words that no rule could want are passed over inside the regex engine.
BETWEEN = r"(?:\\[nrt]|%[0-7][0-9a-fA-F]|[^\w-])*+"
CANDIDATE = (
    rf"eyJ|--|{either(PREFIXES)}|{either(COMMON_PREFIXES)}|(?i:bearer|basic)"
    r"""|[\w-]*+(?:(?<=-BEGIN)|>|[\\"'\]]*+[ \t]*+(?:[=:]|%3[Dd])|[\\"'\]]++[ \t]*+,)"""
)
NEXT_WORD = pattern(rf"{BETWEEN}(?:(?!{CANDIDATE})[\w-]++{BETWEEN})*+([\w-]+)")
TOKEN = pattern(
    rf"(?=eyJ[\w-]*\.[\w-]*\.)[\w.-]*[\w-]|{either(PREFIXES)}[\w-]{{16,}}"
    rf"|{either(COMMON_PREFIXES)}[\w-]{{16,}}+(?<=[A-Za-z0-9]{{16}})"
)
ELEMENT = pattern(r">([^<]*)</")
WORD_MARKS = ascii_letters + digits + "_-"
PEM = pattern(r"-----BEGIN(?=[A-Z ]*PRIVATE KEY)[A-Z ]*+(?:.*?-----END[A-Z ]*-*|.*)")
URL = pattern(r'://((?:(?!://)[^\x00- "])*)')
SEPARATOR = pattern(r"""([\\"'\]]*+)([ \t]*+)(?!==|::|://)(=>|[=:,]|%3[Dd]|)""")
BLANKS = pattern(r"[ \t]*")
QUOTED = pattern(
    r"""b?(?:"((?:\\.?|[^"])*)|'((?:\\.?|[^'])*)"""
    r"""|\\"((?:(?!\\")(?:\\\\\\.?|\\.?|.))*)|\\'((?:(?!\\')(?:\\\\\\.?|\\.?|.))*))"""
)
IN_BRACKETS = pattern(r"""\\.?|"(?:\\.?|[^"])*"?|'(?:\\.?|[^'])*'?|[][(){}]""")
SCHEME = pattern(r"(?i:bearer|basic|token)(?![\w-])[ \t]*")
PHRASE_KEY = pattern(r"(?:password|passwd|passphrase|pass|pwd|secret)\d*\Z")
BEFORE_WORD = pattern(r"[,;')\]}\\]*+[ \t]++(?![\w.'-]*+[=:])")
LINE = pattern(r"[^\r\n]*")
BARE = pattern(r'(?:[^\x00- "&]|&(?![\w-]*=))*')
CREDENTIALS = pattern(r"[ \t]+([\w.~+/|-]*[\w~+/|-])=*")


def fold(key):
    return PUNCTUATION.sub("", key).encode().lower().decode()


def is_flag(item):
    return isinstance(item, str) and item.startswith("--") and "=" not in item


class Redactor:
    def __init__(self, keys=(), values=()):
        self.keys = tuple(filter(None, map(fold, keys)))
        self.values = [value for value in values if value]
        self.is_secret_key = lru_cache(1024)(self.is_secret_key)

    def is_secret_key(self, key):
        if key.endswith(("_KEY", "_PASS", "_AUTH")):
            return True
        key = fold(key)
        if HARMLESS_KEY.search(key):
            return key.endswith(self.keys) or any(part in key for part in PARTS.split())
        return key.endswith(self.keys) or bool(SECRET_KEY.search(key))

    def redact(self, value):
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {
                self.redact(key): self.under(key, item) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            keys = (key if len(value) == 2 or is_flag(key) else None for key in value)
            return type(value)(map(self.under, (None, *keys), value))
        return value

    def under(self, key, item):
        return (
            MASK
            if isinstance(key, str) and self.is_secret_key(key)
            else self.redact(item)
        )

    def text(self, text):
        spans, at = [], 0
        while word := NEXT_WORD.match(text, at):
            start, at = word.span(1)
            if span := self.secret_at(text, start, at):
                at = span[1]
                if span[0] < span[1]:
                    spans.append(span)
        for value in self.values:
            start = -1
            while (start := text.find(value, start + 1)) >= 0:
                spans.append((start, start + len(value)))
        parts, done = [], 0
        for start, end in sorted(spans):
            if start > done or not parts:
                parts += (text[done:start], MASK)
            done = max(done, end)
        return "".join(parts) + text[done:]

    def secret_at(self, text, start, end):
        word = text[start:end]
        found = TOKEN.match(text, start) or (
            word.endswith("-----BEGIN") and PEM.match(text, end - 10)
        )
        if found:
            return found.span()
        return (
            url_password(text, end)
            or self.keyed_value(text, start, end)
            or credentials(text, word, end)
        )

    def keyed_value(self, text, start, end):
        key, found = text[start:end], SEPARATOR.match(text, end)
        if text.endswith("<", 0, start) and text.startswith(">", end):
            element = ELEMENT.match(text, end)
            return element.span(1) if element and self.is_secret_key(key) else None
        if not found:
            return None
        closer, gap, separator = found.groups()
        is_flag, after = key.startswith("--"), found.end()
        in_tuple = text.endswith(("('", '("', "(b'", '(b"'), 0, start)
        if separator == "," and not (closer and (is_flag or in_tuple)):
            separator, after = "", after - 1
        if not separator and not (
            is_flag and gap and text[after : after + 1] not in ("", "-")
        ):
            return None
        in_query = text.endswith(("?", "&"), 0, start) and key.lower() in (
            "key",
            "sig",
            "code",
        )
        if key.lower() == "key" and text.endswith((" ", "."), 0, start):
            key = text[len(text[: start - 1].rstrip(WORD_MARKS)) : end]
        is_one_word = is_flag or text.endswith(("?", "&"), 0, start)
        start = BLANKS.match(text, after).end()
        if not (in_query or self.is_secret_key(key)):
            return None
        span = value_span(text, start, key)
        if text[slice(*span)] in PLACEHOLDERS:
            return None
        is_bare = span[0] == start and not text.startswith(("[", "{", "("), start)
        is_phrase = PHRASE_KEY.search(fold(key)) or fold(key).endswith(self.keys)
        if is_bare and is_phrase and not is_one_word:
            return start, phrase_end(text, span[1])
        return span


def phrase_end(text, end):
    while (gap := BEFORE_WORD.match(text, end)) and (
        found := word_end(text, gap.end())
    ) > gap.end():
        end = found
    return end


def word_end(text, at):
    return at + len(BARE.match(text, at)[0].rstrip(",;')]}\\"))


def value_span(text, start, key):
    if quoted := QUOTED.match(text, start):
        return quoted.span(quoted.lastindex)
    at = start
    if text.startswith(("[", "{", "("), start):
        at, depth = len(text), 0
        for mark in IN_BRACKETS.finditer(text, start):
            depth += (mark[0] in "[{(") - (mark[0] in "]})")
            if not depth:
                at = mark.end()
                break
    elif scheme := SCHEME.match(text, start):
        at = scheme.end()
    elif fold(key).endswith(("authorization", "cookie")):
        return LINE.match(text, start).span()
    return start, word_end(text, at)


def url_password(text, end):
    if not (found := URL.match(text, end)):
        return None
    url = found[1]
    authority = re.split("[/?#]", url, maxsplit=1)[0]
    colon, at = authority.find(":"), authority.rfind("@")
    if at < 0 <= colon and url[0] != "[" and authority[colon + 1 :].strip("0123456789"):
        at = url.rfind("@")
    if at >= 0:
        return found.start(1) + (colon + 1 if colon < at else 0), found.start(1) + at


def credentials(text, word, end):
    word = word.lower()
    if (
        word in ("bearer", "basic")
        and (found := CREDENTIALS.match(text, end))
        and len(run := found[1]) >= 6
    ):
        is_secret = (
            run.lower() not in PROSE.split()
            if word == "bearer"
            else re.search("[A-Z0-9]", run[1:])
        )
        return (found.start(1), found.end()) if is_secret else None
