import json
import sys

import pytest
import regex

from arbormcp._log.hidden_characters import escape_hidden, on_one_line, without_hidden

EVERY_CHARACTER = "".join(map(chr, range(sys.maxunicode + 1)))


def test_all_that_unicode_would_not_show_is_escaped_as_json():
    hidden = r"[\p{Default_Ignorable_Code_Point}\p{Cc}\p{Zl}\p{Zp}]"
    text = "a".join(["", *regex.findall(hidden, EVERY_CHARACTER)])
    shown = on_one_line(text)
    assert shown.isascii() and shown.isprintable()
    assert json.loads(f'"{shown}"') == text
    assert set(without_hidden(text)) == set("a\t\n\u2028\u2029")


@pytest.mark.parametrize(
    "text",
    [
        "\U0001f469\u200d\U0001f4bb \u2764\ufe0f\u200d\U0001f525 1\ufe0f\u20e3",
        "\u0645\u06cc\u200c\u0631\u0648\u0645",
        "Caf\xe9\xa0\u65e5\u672c\u3000\ta\nb",
    ],
)
def test_emoji_and_every_script_keep_their_spelling(text):
    assert escape_hidden(text) == without_hidden(text) == text


def test_a_run_of_joiners_cannot_carry_a_message():
    assert escape_hidden("\xe9\u200d\u200c\u200d") == "\xe9\u200d\\u200c\\u200d"
