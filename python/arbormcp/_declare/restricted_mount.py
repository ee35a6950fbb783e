"""A `Server` that is mounted with options."""

from collections.abc import Iterator
from contextlib import suppress

from arbormcp._wire.errors import DefinitionError

from .definitions import Definition, Kind, Tool
from .mount_policy import ListedTool, Mistake, MountPolicy, unmatched
from .node import ChildMount, ServerNode, prefix_of


class RestrictedMount(ChildMount):
    """A pattern that matches nothing stops the start.

    If it may be meant for a remote server below the child, which has yet to list its
    tools, then that server's tools are withheld until it matches one.
    """

    def __init__(
        self, node: ServerNode, name: str, namespace: str | None, policy: MountPolicy
    ) -> None:
        super().__init__(node, name, namespace)
        self.scopes = policy.scopes
        self._policy = policy
        self._prefixes = [prefix_of(namespace)]
        # Each with the prefixes of the names that it holds back.
        self._unsettled: dict[Mistake, tuple[str, ...]] = {}

    @property
    def fault(self) -> str | None:
        return next((mistake.text for mistake in self._unsettled), None)

    def admits(self, kind: Kind) -> bool:
        return self._policy.admits(kind)

    def served(self, definition: Definition) -> Definition | None:
        if not self.admits(definition.kind):
            return None
        if isinstance(definition, Tool):
            tool = ListedTool.of(definition)
            if self._unsettled:
                self._settle_with(tool)
            if self._withholds(definition):
                return None
            if not self._policy.keeps(tool, self._prefixes):
                return None
        return super().served(self._policy.apply(definition))

    def check(self, *, has_started: bool) -> None:
        tools = list(map(ListedTool.of, self.child.registry.tools.values()))
        late = list(_late_prefixes(self.child, has_started))
        for pattern in self._policy.inclusions:
            is_met = any(pattern.matches(tool.names, tool.tags) for tool in tools)
            if not (is_met or late):
                raise self._error(unmatched("include", pattern, tools))
        unsettled = {}
        for mistake in self._policy.mistakes(tools, self._prefixes):
            pattern = mistake.pattern
            unsettled[mistake] = tuple(
                prefix
                for prefix in late
                if pattern.by_tag
                or pattern.may_follow(prefix)
                or pattern.may_follow(self._prefixes[0] + prefix)
            )
            if not unsettled[mistake]:
                raise self._error(mistake)
        self._unsettled = unsettled
        if registry := self._registry():
            for definition in list(filter(self._withholds, self._mirrored)):
                registry.discard(self._mirrored.pop(definition))

    def _withholds(self, definition: Definition) -> bool:
        return isinstance(definition, Tool) and any(
            map(definition.name.startswith, self._unsettled.values())
        )

    def _settle_with(self, tool: ListedTool) -> None:
        open = {one.subject for one in self._policy.mistakes([tool], self._prefixes)}
        settled = [one for one in self._unsettled if one.subject not in open]
        for mistake in settled:
            del self._unsettled[mistake]
        registry = self._registry()
        if settled and registry is not None:
            for definition in self.child.registry.all():
                # A name that is taken costs only that tool, as for any remote one.
                with suppress(DefinitionError):
                    self._follow(definition, True)

    def _error(self, mistake: Mistake) -> DefinitionError:
        return DefinitionError(f"The mount of {self.name!r}: {mistake.text}")


def _late_prefixes(node: ServerNode, has_started: bool) -> Iterator[str]:
    """Of each remote server below `node` whose tools may yet arrive."""
    for remote in node.remotes:
        if remote.may_list_late or not has_started:
            yield prefix_of(remote.namespace)
    for mount in node.children:
        for prefix in _late_prefixes(mount.child, has_started):
            yield prefix_of(mount.namespace) + prefix
