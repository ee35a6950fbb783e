"""Which framework a server was written for, and how that version of it behaves.

The frameworks disagree with each other and with their own earlier versions. Every
trait here was observed on the wire; `tests/compat/compare.py` repeats the comparison.
"""

import re
from functools import cache
from importlib import metadata

from arbormcp import DefinitionError

Version = tuple[int, int]

# The newest observed version of each major one, for when another is installed.
_NEWEST: dict[tuple[str, int], Version] = {
    ("mcp", 1): (1, 30),
    ("mcp", 2): (2, 4),
    ("fastmcp", 2): (2, 14),
    ("fastmcp", 3): (3, 4),
    ("fastmcp", 4): (4, 2),
}
_WRITTEN = re.compile(r"(mcp|fastmcp)[ =-]*(\d+)(?:\.(\d+))?(?:\.\d+)?")


class Dialect:
    """The behaviour of one version of `mcp` or `fastmcp`, as a table of traits.

    Nothing else compares versions: a new difference gets a trait here.
    """

    def __init__(self, package: str, version: Version) -> None:
        self.package = package
        self.version = version
        self.is_sdk = package == "mcp"

        # Declarations
        self.takes_title_first = self._sdk_from(2, 0)
        self.decorators_give_components = self._fastmcp_before(3, 0)
        self.has_prefixed_keys = self._fastmcp_from(3, 0)
        self.has_guarding_variables = self._fastmcp_before(3, 0)

        # The server's own methods
        self.gets_disabled_tools = self._fastmcp_before(3, 0)
        self.call_tool_takes_context = self._sdk_from(2, 0)
        self.returns_call_tool_result = self._sdk_from(2, 0)
        self.returns_resource_result = self._fastmcp_from(3, 0)

        # Listings
        self.meta_key = "_fastmcp" if self._fastmcp_before(3, 0) else "fastmcp"
        self.asks_for_json_values = self._fastmcp_from(4, 0)
        self.keeps_titles = self._sdk_before(2, 4)
        self.has_output_schemas = not (
            self._sdk_before(1, 10) or self._fastmcp_before(2, 10)
        )
        self.describes_blocks = self._sdk_before(2, 1)
        self.wraps_typing_dict = self._sdk_before(2, 4)
        self.describes_untyped_lists = not self._fastmcp_from(4, 0)
        self.inlines_references = self._fastmcp_from(3, 0)
        self.reads_docstrings = self._fastmcp_from(3, 2)
        self.cuts_every_docstring = self._fastmcp_from(4, 1)
        self.titles_every_tool = self._fastmcp_from(4, 0)
        self.misreads_quoted_hints = self._fastmcp_before(4, 2)
        self.fills_typed_dicts = self._sdk_before(2, 0)
        self.normalizes_uris = not self._sdk_from(2, 0)

        # Calls
        self.uses_threads = self._sdk_from(2, 0) or self._fastmcp_from(3, 0)
        self.parses_optional_text = self._sdk_before(2, 4)
        self.hides_bad_input = self._sdk_from(2, 4)
        self.decodes_uri_variables = not self._sdk_before(2, 0)
        self.refuses_absolute_paths = self._sdk_from(2, 0) or self._fastmcp_from(4, 0)
        self.has_session_state = self._fastmcp_from(3, 0)

        # Results
        self.indent = 2 if self._sdk_before(2, 4) else None
        self.shows_empty_list = self._sdk_from(2, 4)
        self.serializes_by_type = self._fastmcp_from(4, 0)
        self.marks_wrapped_results = self._fastmcp_from(3, 0)
        self.dumps_resources = self._fastmcp_from(3, 0)
        self.templates_give_json = self._fastmcp_from(3, 0) and version < (4, 0)

        # Failures
        self.masks_prompt_errors = self._sdk_from(2, 4)
        self.missing_arguments_are_invalid = self._sdk_from(2, 4) or self._fastmcp_from(
            4, 1
        )
        self.masks_errors = self._sdk_from(2, 1)
        self.forwards_protocol_errors = self._sdk_from(2, 0)
        self.has_error_codes = self._sdk_from(2, 0) or self._fastmcp_from(4, 0)

    def __str__(self) -> str:
        return f"{self.package} {self.version[0]}.{self.version[1]}"

    def _sdk_before(self, major: int, minor: int) -> bool:
        return self.is_sdk and self.version < (major, minor)

    def _sdk_from(self, major: int, minor: int) -> bool:
        return self.is_sdk and self.version >= (major, minor)

    def _fastmcp_before(self, major: int, minor: int) -> bool:
        return not self.is_sdk and self.version < (major, minor)

    def _fastmcp_from(self, major: int, minor: int) -> bool:
        return not self.is_sdk and self.version >= (major, minor)


def named(text: str) -> Dialect:
    """The dialect written as "mcp 1", "mcp 2.2" or "fastmcp 4"."""
    found = _WRITTEN.fullmatch(str(text).strip().lower())
    if found is None or (found[1], int(found[2])) not in _NEWEST:
        choices = ", ".join(f'"{package} {major}"' for package, major in _NEWEST)
        raise DefinitionError(
            f"dialect= takes {choices}, with or without a minor version; not {text!r}."
        )
    package, major = found[1], int(found[2])
    if found[3] is not None:
        return Dialect(package, (major, int(found[3])))
    present = installed(package)
    if present is not None and present[0] == major:
        return Dialect(package, present)
    return Dialect(package, _NEWEST[package, major])


def of_fastmcp() -> Dialect:
    """The installed FastMCP's, or else the newest."""
    return Dialect("fastmcp", installed("fastmcp") or _NEWEST["fastmcp", 4])


def of_either_fastmcp() -> Dialect:
    """Two classes are named FastMCP. What is installed tells which a server used."""
    sdk = installed("mcp")
    if installed("fastmcp") is None and sdk is not None and sdk < (2, 0):
        return Dialect("mcp", sdk)
    return of_fastmcp()


@cache
def installed(package: str) -> Version | None:
    """The version of a framework, without importing it."""
    for distribution in (package, f"{package}-slim"):
        try:
            major, minor = re.findall(r"\d+", metadata.version(distribution))[:2]
        except metadata.PackageNotFoundError:
            continue
        return int(major), int(minor)
    return None
