"""Turns names, descriptions and queries into the words that are compared."""

import re

# Chinese, Japanese and Thai put no spaces between words, so each character counts.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_LINK = re.compile(r"https?://\S+")

_FILLERS = """
a an the of to in on at by for from with as and or is are be was it its this that
these those s do does can how what which please
"""

# Words that APIs of any field use for the same thing. None belongs to one API.
_SAME_MEANING = """
get fetch retrieve read view show display lookup describe
list enumerate browse show all
create add new make insert register
update edit change modify set patch alter rename
delete remove erase destroy drop clear
search find query look
start run launch begin trigger execute
stop cancel abort halt terminate
enable activate
disable deactivate
check verify test whether
send submit post
my me mine i authenticated
user person someone
"""

_SHORT_FORMS = {
    "admin": "administrator",
    "app": "application",
    "config": "configuration",
    "db": "database",
    "dir": "directory",
    "doc": "document",
    "env": "environment",
    "id": "identifier",
    "info": "information",
    "msg": "message",
    "org": "organization",
    "pr": "pull request",
    "ref": "reference",
    "repo": "repository",
    "stat": "statistics",
    "var": "variable",
}


def _meanings() -> dict[str, list[str]]:
    """For each word, a made-up word for every group that it is in."""
    meanings: dict[str, list[str]] = {}
    for number, group in enumerate(_SAME_MEANING.strip().splitlines()):
        for word in group.split():
            meanings.setdefault(word, []).append(f"meaning{number}")
    return meanings


_MEANINGS = _meanings()
_IGNORED = frozenset(_FILLERS.split())


def words_of(text: str) -> list[str]:
    """The words of `text`, with short forms spelled out.

    They hold only letters and digits, so they are never query syntax.
    """
    words: list[str] = []
    for written in _WORD.findall(_LINK.sub(" ", text)):
        for word in _forms(written):
            if word in _IGNORED:
                continue
            words += _SHORT_FORMS.get(word.removesuffix("s"), word).split()
    return words


def meanings_of(text: str) -> list[str]:
    """Like `words_of`, but synonyms become one word, so a rare one counts no more."""
    meanings: list[str] = []
    for word in words_of(text):
        meanings += _MEANINGS.get(word.removesuffix("s"), [word])
    return meanings


def _forms(written: str) -> list[str]:
    """`listIssues` is two words, but `GitHub` is one, so both readings are kept."""
    word = written.lower()
    if written[1:] == word[1:]:
        return [word]
    parts = _HUMP.sub(" ", written).lower().split()
    if len(parts) == 1:
        return parts
    return [word, *parts]
