"""Holds a remote server to its saved contract: `mount(..., contract=)`.

Callers are shown the contract's entries, and never the server's. `_contract` compares
the two, and an entry with a breaking change is withdrawn.
"""

import os
import shlex
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from arbormcp._client.remote import Remote
from arbormcp._contract.changes import entry_changes, instruction_changes
from arbormcp._contract.file import SECTIONS, as_listed, noun, read_contract
from arbormcp._contract.schema_changes import Change
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Kind
from arbormcp._declare.fixed_arguments import declared_arguments, folded
from arbormcp._declare.uri_template import UriTemplate, remote_template
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import redact
from arbormcp._support.tables import BoundedDict
from arbormcp._support.text import for_shell
from arbormcp._wire.errors import DefinitionError, Error, ToolError
from arbormcp._wire.listings import LISTINGS
from arbormcp._wire.messages import Json, quoted
from arbormcp._wire.outcomes import Outcome

MAX_REVIEWS = 16  # Principals' connections mostly list the same.
MAX_DIFFERENCES = 200  # For each list.
MAX_TEXT = 1_000
MAX_LISTS = 256  # Whose differences are kept, of all principals.
MAX_REMEMBERED = 10_000  # Differences that are not logged again.

_WORST_FIRST = ("breaks", "warning", "ok")

log = get_logger("arbormcp.gateway")


class Review(NamedTuple):
    """One of the server's lists, against the contract."""

    entries: list[Json]  # The approved ones that still hold.
    broken: frozenset[str]  # The keys of the others.
    new_arguments: dict[str, frozenset[str]]  # By tool, and folded.
    differences: list[Change]

    def admit(self, server: str, tool: str, arguments: Collection[str]) -> None:
        """Raises `ToolError` unless the contract covers this call."""
        if tool in self.broken:
            raise ToolError(f"{_withdrawal(server)} The call did not run.")
        # The comparison assumes that callers send only what the contract declares.
        unapproved = self.new_arguments.get(tool, frozenset())
        for name in arguments if unapproved else ():
            if folded(name) in unapproved:
                raise ToolError(
                    f"Invalid arguments: {quoted(name)} is not an argument of this "
                    "tool. Call again without it."
                )


class PinnedContract:
    """Raises `DefinitionError` for a file that is no contract."""

    def __init__(
        self, path: str | os.PathLike[str], remote: Remote, approved: Json | None = None
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise DefinitionError("mount: contract= takes the path of a contract.")
        self.path = Path(path).expanduser().absolute()
        self.accept_command = _save_command(remote, self.path)
        try:
            self._approved = approved or read_contract(self.path)
        except Error as error:
            raise DefinitionError(
                f"contract=: {error} To make one: {self.accept_command}"
            ) from None
        self.instructions: str | None = self._approved.get("instructions")
        self._reviews: BoundedDict[tuple[Kind, bytes], Review] = BoundedDict(
            MAX_REVIEWS
        )

    def differences(self, server: str, run: ServerRun) -> "Differences":
        return Differences(self, server, run)

    def entries(self, kind: Kind) -> list[Json]:
        """What is listed until the server has been asked."""
        return list(map(as_listed, self._listed(kind)))

    def covers(self, uri: str) -> bool:
        """Whether it has that resource, or a template for it."""
        return uri in self._uris or any(
            template.match(uri) is not None for template in self._templates
        )

    @cached_property
    def _uris(self) -> frozenset[str]:
        return frozenset(entry["uri"] for entry in self._listed("resource"))

    @cached_property
    def _templates(self) -> list[UriTemplate]:
        templates = []
        for entry in self._listed("template"):
            with suppress(DefinitionError):  # Such a one is not served either.
                templates.append(remote_template(entry["uriTemplate"]))
        return templates

    def _listed(self, kind: Kind) -> list[Json]:
        saved = self._approved[LISTINGS[kind].member]
        return [entry for entry in saved if not entry.get("hidden")]

    def review(self, kind: Kind, live: list[Json]) -> Review:
        key = kind, sha256(msgspec.json.encode(live)).digest()
        if key not in self._reviews:
            self._reviews[key] = self._compare(kind, live)
        return self._reviews[key]

    def review_instructions(self, live: str | None) -> list[Change]:
        changes = instruction_changes(self._approved, {"instructions": live})
        return [Change(verdict, text[:MAX_TEXT]) for verdict, text in changes]

    def _compare(self, kind: Kind, live: list[Json]) -> Review:
        section, approved = LISTINGS[kind], self.entries(kind)
        live = [as_listed(one) for one in live if isinstance(one.get(section.key), str)]
        now: Json = {one.member: self._listed(one.kind) for one in SECTIONS}
        now |= {"seenFromInside": False, section.member: live}
        found = list(
            entry_changes(section, {section.member: approved}, now, declared_only=True)
        )
        broken = frozenset(key for key, change in found if change.verdict == "breaks")
        differences = [
            Change(verdict, f"{noun(section)} {quoted(key)}: {text}"[:MAX_TEXT])
            for key, (verdict, text) in found
        ]
        differences.sort(key=lambda change: _WORST_FIRST.index(change.verdict))
        kept = [entry for entry in approved if entry[section.key] not in broken]
        new_arguments = _new_arguments(kept, live) if kind == "tool" else {}
        return Review(kept, broken, new_arguments, differences[:MAX_DIFFERENCES])


class Differences:
    """How one run's server differs from its contract. Each is reported once."""

    def __init__(self, contract: PinnedContract, server: str, run: ServerRun) -> None:
        self.explanation = _withdrawal(server)
        self._contract = contract
        self._server = server
        self._run = run
        # By list, and by the principal whose own it is. None is for the common one.
        self._latest: BoundedDict[tuple[str, str | None], list[Change]]
        self._latest = BoundedDict(MAX_LISTS)
        self._reported: BoundedDict[Change, None] = BoundedDict(MAX_REMEMBERED)

    def approved(self, kind: Kind, live: list[Json], owner: str | None) -> list[Json]:
        """What to serve in the place of a list that the server has given."""
        review = self._contract.review(kind, live)
        self._note((kind, owner), review.differences)
        return review.entries

    def withdrawn(self, live: list[Json]) -> list[Json]:
        """The approved tools that this list breaks."""
        if not any(ones[0].verdict == "breaks" for ones in self._latest.values()):
            return []  # Any caller can ask, so this is kept cheap.
        broken = self._contract.review("tool", live).broken
        return [one for one in self._contract.entries("tool") if one["name"] in broken]

    def forget(self, kind: Kind, owner: str) -> None:
        """That principal has the common list again."""
        self._latest.pop((kind, owner), None)

    def note_instructions(self, live: str | None) -> None:
        self._note(("instructions", None), self._contract.review_instructions(live))

    def report(self) -> Json:
        """For `Server.status`."""
        found = dict.fromkeys(
            one for ones in tuple(self._latest.values()) for one in ones
        )
        worst_first = sorted(found, key=lambda one: _WORST_FIRST.index(one.verdict))
        return {
            "path": str(self._contract.path),
            "differences": [one._asdict() for one in worst_first],
            "accept": self._contract.accept_command,
        }

    def _note(self, key: tuple[str, str | None], changes: list[Change]) -> None:
        gone = set(self._latest.pop(key, ())).difference(changes)
        if changes:
            self._latest[key] = changes
        if gone:  # If it comes back, that is news.
            for change in gone.difference(*self._latest.values()):
                self._reported.pop(change, None)
        for change in changes:
            if change not in self._reported:
                self._reported[change] = None
                self._report(change)

    def _report(self, change: Change) -> None:
        breaks = change.verdict == "breaks"
        effect = "It is withdrawn." if breaks else "Callers see the approved version."
        accept = f"To accept it, run this and reload: {self._contract.accept_command}"
        text = f"{change.text}. {effect} {accept}"
        write = log.error if breaks else log.warning
        write("%s differs from its contract: %s", self._server, text)
        outcome: Outcome = "error" if breaks else "ok"
        self._run.services.observer.record(
            "contract", outcome, server=self._server, detail=text
        )


def _withdrawal(server: str) -> str:
    """What a caller is told of an entry that has been withdrawn."""
    return (
        f"The server {server!r} has changed it in a way that breaks its contract, so "
        "it is withdrawn until the gateway's operator accepts the change."
    )


def _new_arguments(approved: list[Json], live: list[Json]) -> dict[str, frozenset[str]]:
    def names(tool: Json) -> frozenset[str]:
        return frozenset(map(folded, declared_arguments(tool.get("inputSchema") or {})))

    known = {tool["name"]: names(tool) for tool in approved}
    return {
        tool["name"]: added
        for tool in live
        if tool["name"] in known and (added := names(tool) - known[tool["name"]])
    }


def _save_command(remote: Remote, path: Path) -> str:
    """Less what may be a secret: the environment, the headers and a URL's query."""
    target = shlex.join(remote.command)  # As `split_command` reads it, on any system.
    if remote.url is not None:
        target = urlsplit(remote.url)._replace(netloc=remote._label, query="").geturl()
    words = ["arbormcp", "check", str(redact(target)), "--save", str(path)]
    if len(remote.command) == 1:  # It would be taken for a module.
        words.append("--command")
    if remote.cwd is None:
        return for_shell(*words)
    enter = "pushd" if os.name == "nt" else "cd"  # cmd.exe's `cd` stays on its drive.
    return f"{for_shell(enter, os.fspath(remote.cwd))} && {for_shell(*words)}"
