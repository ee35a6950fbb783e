"""Splits a docstring into its prose and what it says of each parameter."""

import inspect
import re
import textwrap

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
        import docstring_parser

        style = str(section.lastgroup)
        body = textwrap.indent(section[style], "  ") if style == "GOOGLE" else section[style]
        try:
            parsed = docstring_parser.parse(f".\n\n{_HEADINGS[style]}{body}", docstring_parser.Style[style])
        except docstring_parser.ParseError:
            continue  # prose under a heading describes no parameter
        for parameter in parsed.params:
            if parameter.description:
                found |= {name.strip(): parameter.description for name in parameter.arg_name.split(",")}
    return found
