"""Makes a mount of `Server.mount`'s arguments, and adds, removes or replaces mounts.

While a server is stopped that is a change to its node. While it runs, the change goes
through `running_mounts`.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from arbormcp._core.call.context import Context
from arbormcp._declare.node import AnyMount, ChildMount, ServerNode
from arbormcp._declare.options import MountedToolOptions
from arbormcp._wire.errors import DefinitionError, NotFound
from arbormcp._wire.messages import Json

if TYPE_CHECKING:
    from .running_mounts import RunningMounts


class HasNode(Protocol):
    """A `Server`, whose own module imports this one."""

    _node: ServerNode


def make_mount(
    child: Any,
    namespace: str | None = None,
    *,
    include: Collection[str] | None = None,
    exclude: Collection[str] = (),
    scopes: Collection[str] = (),
    tools: Mapping[str, MountedToolOptions] | None = None,
    prompts: bool = True,
    resources: bool = True,
    contract: str | os.PathLike[str] | None = None,
    approved: Json | None = None,
    permits: Callable[[str], bool] | None = None,
    confirms: Callable[[str], bool] | None = None,
) -> AnyMount:
    """Checks the options, and starts nothing. Raises `DefinitionError`.

    `approved` is the content of `contract`, if that has been read already. `permits`
    and `confirms` are as for `MountPolicy`.
    """
    node = getattr(child, "_node", None)
    if isinstance(node, ServerNode) and contract is not None:
        raise DefinitionError(
            "contract= goes with a Remote. A Server changes only when it is built, so "
            "check it with `arbormcp check --against`."
        )
    is_whole = include is None and prompts is True and resources is True
    has_options = not is_whole or exclude or scopes or tools or permits or confirms
    if isinstance(node, ServerNode) and not has_options:
        return ChildMount(node, child.name, namespace)
    from arbormcp._declare.mount_policy import MountPolicy

    policy = MountPolicy(
        Context.current,
        *(include, exclude, scopes, tools, prompts, resources, permits, confirms),
    )
    if isinstance(node, ServerNode):
        from arbormcp._declare.restricted_mount import RestrictedMount

        return RestrictedMount(node, child.name, namespace, policy)
    from arbormcp._client.remote import Remote
    from arbormcp._gateway.mounts import Mount

    if not isinstance(child, Remote):
        raise DefinitionError(
            "mount() takes a Server, or a Remote for a URL or a command."
        )
    if contract is None:
        return Mount(child, namespace, policy=policy)
    from arbormcp._gateway.contracts import PinnedContract

    return Mount(
        child,
        namespace,
        policy=policy,
        contract=PinnedContract(contract, child, approved),
    )


def add_mount(server: HasNode, mount: AnyMount) -> None:
    """As `Server.mount`."""
    node = server._node
    if not node.runs:
        return node.mount(mount)
    family = mount.child.family() if isinstance(mount.child, ServerNode) else ()
    if any(one.audit_hooks or one.readiness_checks for one in family):
        raise DefinitionError(
            f"{mount.name!r} has an audit hook or a readiness check, so mount it "
            "before the server starts."
        )
    running = _running(node)
    running.in_loop(running.add, node, mount)


def remove_mounts(server: HasNode, which: object) -> None:
    """As `Server.unmount`."""
    node = server._node
    mounts: list[AnyMount] = [*node.remotes, *node.children, *node.starting]
    child = getattr(which, "_node", which)
    named = [one for one in mounts if one.child is child or one.name == which]
    if not named:
        names = ", ".join(repr(one.name) for one in mounts) or "none"
        raise NotFound(f"{which!r} is not mounted. The mounts are: {names}.")
    if node.runs:
        running = _running(node)
        return running.in_loop(running.remove, node, named)
    for mount in named:
        node.unmount(mount)


async def replace_mounts(
    server: HasNode, old: Sequence[AnyMount], new: Sequence[AnyMount]
) -> None:
    """Put `new` in the place of `old`, in one step, on a server that runs in this loop.

    Raises `Error`, and changes nothing then. The new servers are started first, and the
    old ones drain afterwards. A mount with the child and the namespace of an old one
    takes over its connections.
    """
    await _running(server._node).replace(server._node, old, new)


def close_connections_of(server: HasNode, owners: Collection[str]) -> None:
    """Stop the children and sessions that these principals have of their own."""
    _running(server._node).close_connections_of(owners)


def _running(node: ServerNode) -> "RunningMounts":
    from .running_mounts import running_mounts_of

    return running_mounts_of(node)
