"""What `Server.mount` was told of each `Remote`, and where in the tree it stands."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from arbormcp._client.remote import Remote
from arbormcp._core.call.peer import Peer
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._declare.mount_policy import ListedTool, MountPolicy
from arbormcp._declare.node import (
    AnyMount,
    ChildMount,
    ServerNode,
    check_namespace,
    prefix_of,
    remotes_after,
)
from arbormcp._declare.options import require
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.messages import Json

if TYPE_CHECKING:
    from .contracts import PinnedContract


class Mount:
    """One `Remote` on one server. Raises `DefinitionError` for a bad option."""

    def __init__(
        self,
        remote: Remote,
        namespace: str | None,
        policy: MountPolicy,
        contract: "PinnedContract | None" = None,
    ) -> None:
        check_namespace(namespace)
        self.remote = remote
        self.namespace = namespace
        self.name = namespace or remote._label
        self.prefix = prefix_of(namespace)
        self.policy = policy
        self.scopes = policy.scopes
        self.contract = contract
        self.is_running = False
        for pattern in policy.patterns:
            fix = "a remote server's tools have no tags. Name the tools"
            require(not pattern.by_tag, "mount", f"for {pattern.text!r}, {fix}")
        if contract is not None:  # Then its tools are known already.
            tools = list(map(listed_tool, contract.entries("tool")))
            for mistake in policy.mistakes(tools, [self.prefix]):
                raise DefinitionError(
                    f"By the contract {contract.path}, {mistake.text}"
                )

    @property
    def child(self) -> Remote:
        return self.remote

    @property
    def may_list_late(self) -> bool:
        if self.contract is not None:
            return False
        return not self.remote.required or self.remote._depends_on_caller


MountPath = tuple[ChildMount, ...]
"""The mounted servers between a run's own and a mount."""

Replacement = tuple[ServerNode, Sequence[AnyMount], Sequence[AnyMount]]
"""A node, and the arguments of its `replace_mounts`."""


class Place(NamedTuple):
    """A mount as one run sees it. A server that is mounted twice gives it two paths."""

    mount: Mount
    node: ServerNode
    paths: list[MountPath]

    def prefixes(self) -> list[str]:
        """What callers see before the name of one of its tools."""
        return [
            "".join(prefix_of(step.namespace) for step in path) + self.mount.prefix
            for path in self.paths
        ]

    def leads_where(self, other: "Place") -> bool:
        """Whether the two differ only in their options."""
        ours, theirs = self.mount, other.mount
        is_same = self.node is other.node and ours.remote is theirs.remote
        return is_same and ours.namespace == theirs.namespace

    def admits(self, kind: Kind) -> bool:
        """False if a mount on the way has `prompts=False` or `resources=False`."""
        return self.mount.policy.admits(kind) and bool(self._paths_for(kind))

    def is_open_to(self, peer: Peer) -> bool:
        """Whether this caller has the scopes of every mount on some way to it."""
        return peer.holds(self.mount.scopes) and any(
            all(peer.holds(step.scopes) for step in path) for path in self.paths
        )

    def with_middleware(self, definition: Definition) -> Definition:
        """A definition that has its final name, behind the servers on the way to it."""
        path = self._paths_for(definition.kind)[0]
        scopes = definition.scopes.union(*(step.scopes for step in path))
        mounts = tuple(step.child for step in path)
        return replace(definition, mounts=mounts, scopes=scopes)

    def as_served(self, definition: Definition) -> Iterator[Definition]:
        """A definition that is in no registry, as the outermost server has it."""
        for path in self.paths:
            served: Definition | None = definition
            for step in reversed(path):
                served = served and step.served(served)
            if served is not None:
                yield served

    def faults_on_the_way(self) -> list[str]:
        """Why a mounted server between the run's own and this one withholds tools."""
        return [step.fault for path in self.paths for step in path if step.fault]

    def _paths_for(self, kind: Kind) -> list[MountPath]:
        return [path for path in self.paths if all(one.admits(kind) for one in path)]


def places(root: ServerNode, after: Replacement | None = None) -> list[Place]:
    """Every mount below `root`, once: a server's own first, in their order."""
    found: dict[Mount, Place] = {}

    def walk(node: ServerNode, path: MountPath) -> None:
        remotes, children = node.remotes, node.children
        if after is not None and node is after[0]:
            _, old, new = after
            remotes = remotes_after(remotes, old, new)
            children = [one for one in children if one not in old]
            children += [one for one in new if isinstance(one, ChildMount)]
        for mount in remotes:
            assert isinstance(mount, Mount)
            found.setdefault(mount, Place(mount, node, [])).paths.append(path)
        for child in children:
            if child not in path:  # A circle, which the node is about to refuse.
                walk(child.child, (*path, child))

    walk(root, ())
    return list(found.values())


def listed_tool(entry: Json) -> ListedTool:
    """An entry of a server's `tools/list`, which may be malformed."""
    schema = entry.get("inputSchema")
    document = schema if isinstance(schema, dict) else {}
    return ListedTool([str(entry.get("name"))], (), lambda: document)
