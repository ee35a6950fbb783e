"""Splits a docstring into its prose and what it says of each parameter."""

import inspect
import re
import textwrap
from contextlib import suppress

_TITLES = "(?:Args|Arguments|Attributes|Keyword Args|Keyword Arguments|Other Parameters|Parameters|Params)"
_INDENTED = r"(?:\n*[ \t]+\S.*\n)"
_SECTION = re.compile(
    rf"^{_TITLES}:[ \t]*\n(?P<GOOGLE>{_INDENTED}+|(?:\w+(?: \(.*\))?: .*\n{_INDENTED}*)+)"
    rf"|^{_TITLES}[ \t]*\n---+[ \t]*\n(?P<NUMPYDOC>(?:(?!.+\n---+[ \t]*\n).*\n)*)"
    rf"|^(?P<REST>:(?:param|parameter|arg|argument|key|keyword|type) .*\n{_INDENTED}*)",
    re.MULTILINE | re.IGNORECASE,
)
_HEADINGS = {"GOOGLE": "Args:\n", "NUMPYDOC": "Parameters\n----------\n", "REST": ""}


def summary(docstring: str | None) -> str | None:
    """Everything but the parameter sections, as written."""
    prose = _SECTION.sub("", inspect.cleandoc(docstring or "") + "\n")
    return re.sub(r"\n{3,}", "\n\n", prose).strip() or None


def descriptions(docstring: str | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for section in _SECTION.finditer(inspect.cleandoc(docstring or "") + "\n"):
        from docstring_parser import DocstringStyle, ParseError, parse

        style = str(section.lastgroup)
        entries = [section[style]]
        if (
            style == "GOOGLE"
        ):  # one at a time, because the parser gives up on a section with a stray line
            entries = [
                textwrap.indent(e, "  ")
                for e in re.split(r"\n(?=\S)", textwrap.dedent(entries[0]))
            ]
        for entry in entries:
            with suppress(ParseError):
                for item in parse(
                    f".\n\n{_HEADINGS[style]}{entry}", DocstringStyle[style]
                ).params:
                    found |= dict.fromkeys(
                        re.split(", *", item.arg_name), item.description or ""
                    )
    return {name: text for name, text in found.items() if text}
