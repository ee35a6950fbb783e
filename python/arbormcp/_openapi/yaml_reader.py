"""Reads YAML as OpenAPI means it: keys are text, and values are those of JSON."""

import re
from typing import Any, ClassVar

import yaml

from .parts import Unusable, object_of

# PyYAML follows YAML 1.1, in which `no`, `12:30`, `007` and dates are not text.
_SCALARS = {
    "null": (r"~|null|Null|NULL|", ["~", "n", "N", ""]),
    "bool": (r"true|True|TRUE|false|False|FALSE", "tTfF"),
    "int": (r"[-+]?(0|[1-9][0-9]*)", "+-0123456789"),
    "float": (r"[-+]?(0|[1-9]\d*|(?=\.\d))(\.\d*)?([eE][-+]?\d+)?", "+-.0123456789"),
    "merge": (r"<<", "<"),
}

# What the parser's own message does not name, and an editor may not show.
_CULPRITS = {
    rb"^ *\t": "is indented with a tab",
    rb"(^ *|:|-)\xc2\xa0": "has a no-break space",
    rb"^```": "is a Markdown fence",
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

    def __init__(self, data: bytes) -> None:
        _SafeLoader.__init__(self, data)
        _Composer.__init__(self)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        self.flatten_mapping(node)
        names = [str(key.value) for key, _ in node.value]
        paths = [name for name in names if name.startswith("/")]
        # Repeats are compared, so they cannot be filled in later.
        deep = deep or len(set(paths)) < len(paths)
        values = [self.construct_object(value, deep) for _, value in node.value]
        return object_of(zip(names, values, strict=True))


for _name, (_pattern, _starts) in _SCALARS.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_name}", re.compile(rf"(?![-+]$)({_pattern})$"), _starts
    )


def read_yaml(data: bytes) -> Any:
    """The value that `data` holds. Raises `Unusable`."""
    try:
        return yaml.load(data, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise Unusable(f"it is not valid YAML: {reason}{_hint(data, error)}") from None


def _hint(data: bytes, error: Exception) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return ""
    # The parser may notice a line late.
    first = max(mark.line - 1, 0)
    for number, line in enumerate(data.splitlines()[first : mark.line + 1], first + 1):
        for pattern, cause in _CULPRITS.items():
            if re.search(pattern, line):
                return f". Line {number} {cause}"
    return ""
