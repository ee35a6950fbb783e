"""Reads YAML as OpenAPI means it: keys are text, and values are those of JSON."""

import re
from typing import Any, ClassVar

import yaml

from .parts import Unusable

# PyYAML follows YAML 1.1, in which `no`, `12:30`, `007` and dates are not text.
_SCALARS = {
    "null": (r"~|null|Null|NULL|", ["~", "n", "N", ""]),
    "bool": (r"true|True|TRUE|false|False|FALSE", "tTfF"),
    "int": (r"[-+]?(0|[1-9][0-9]*)", "+-0123456789"),
    "float": (r"[-+]?(0|[1-9][0-9]*|(?=\.\d))(\.\d*)?([eE][-+]?\d+)?", "+-.0123456789"),
    "merge": (r"<<", "<"),
}

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):  # type: ignore[misc]
    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {}

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        self.flatten_mapping(node)
        return {
            str(key.value): self.construct_object(value, deep)
            for key, value in node.value
        }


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
        raise Unusable(f"it is not valid YAML: {reason}") from None
