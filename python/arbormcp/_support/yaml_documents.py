"""Reads YAML 1.2 with PyYAML, which by itself follows YAML 1.1.

In 1.1, `no`, `12:30`, `1_000` and dates are not text, and `010` is eight. Importing
this module raises `ImportError` without PyYAML.
"""

import re
from typing import Any, ClassVar

import yaml

from arbormcp._support.documents import TOO_DEEP, MakeObject, without_repeats

_TAG = "tag:yaml.org,2002:"
_NUMBER_STARTS = "+-.0123456789"

# The unquoted values that are not text: by type, a pattern and its first characters.
_Scalars = dict[str, tuple[str, Any]]
_LITERALS: _Scalars = {
    "null": (r"~|null|Null|NULL|", ["~", "n", "N", ""]),
    "bool": (r"true|True|TRUE|false|False|FALSE", "tTfF"),
}
# The core schema of YAML 1.2 (section 10.3.2).
_CORE_SCALARS = _LITERALS | {
    "int": (r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+", _NUMBER_STARTS),
    "float": (
        r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"
        r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
        _NUMBER_STARTS,
    ),
}
# What the authors of API documents mean: `007` is a code, and `<<` merges.
_JSON_SCALARS = _LITERALS | {
    "int": (r"[-+]?(0|[1-9][0-9]*)", _NUMBER_STARTS),
    "float": (r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", _NUMBER_STARTS),
    "merge": (r"<<", "<"),
}

# What the parser's own message does not name, and an editor may not show.
_CULPRITS = {
    r"^ *\t": "is indented with a tab",
    r"(^ *|:|-)\xa0": "has a no-break space",
    r"^```": "is a Markdown fence",
}

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Composer(yaml.composer.Composer):
    """YAML lets an anchor's name be used again, which PyYAML refuses."""

    def compose_node(self: Any, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)
        return super().compose_node(parent, index)


class _Loader(_Composer, _SafeLoader):  # type: ignore[misc]
    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, scalars: _Scalars) -> None:
        for name, (pattern, starts) in scalars.items():
            cls.add_implicit_resolver(_TAG + name, re.compile(f"({pattern})$"), starts)

    def __init__(self, text: str, make_object: MakeObject) -> None:
        _SafeLoader.__init__(self, text)
        _Composer.__init__(self)
        self._make_object = make_object

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        self.flatten_mapping(node)
        keys = [self.construct_key(key) for key, _ in node.value]
        # `make_object` may compare the values of a repeated key, so these cannot wait.
        deep = deep or len(set(keys)) < len(keys)
        values = [self.construct_object(value, deep) for _, value in node.value]
        return self._make_object(zip(keys, values, strict=True))

    def construct_key(self, node: Any) -> Any:
        return str(node.value)


class _JSONLoader(_Loader, scalars=_JSON_SCALARS):
    pass


class _CoreLoader(_Loader, scalars=_CORE_SCALARS):
    def construct_key(self, node: Any) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError(f"The key on line {node.start_mark.line + 1} is not text.")
        return self.construct_object(node)

    def construct_integer(self, node: Any) -> int:
        digits = self.construct_scalar(node)
        return int(digits, 0 if digits.startswith(("0o", "0x")) else 10)


_CoreLoader.add_constructor(_TAG + "int", _CoreLoader.construct_integer)


def parse_yaml(
    text: str, make_object: MakeObject = without_repeats, *, core_schema: bool = False
) -> Any:
    """The value that `text` holds. Raises `ValueError`, with a sentence for the user.

    Keys are text and numbers are written as in JSON, unless `core_schema` asks for
    what any other YAML 1.2 parser would read.
    """
    loader = _CoreLoader if core_schema else _JSONLoader
    try:
        return loader(text, make_object).get_single_data()
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ValueError(
            f"This is not valid YAML: {reason.rstrip('.')}.{_hint(text, error)}"
        ) from None


def _hint(text: str, error: Exception) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return ""
    # The parser may notice a line late.
    first = max(mark.line - 1, 0)
    for number, line in enumerate(text.splitlines()[first : mark.line + 1], first + 1):
        for pattern, cause in _CULPRITS.items():
            if re.search(pattern, line):
                return f" Line {number} {cause}."
    return ""
