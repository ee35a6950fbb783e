"""FastMCP's `enable` and `disable` rules."""

from collections.abc import Collection
from dataclasses import dataclass

from ._component import Component
from ._resources import Resource


@dataclass(frozen=True)
class Rule:
    """Switches what meets every criterion given. With none, it switches everything."""

    enables: bool
    names: Collection[str] | None = None
    keys: Collection[str] | None = None
    tags: Collection[str] | None = None
    components: Collection[str] | None = None

    def matches(self, component: Component, key: str) -> bool:
        """`key` is the name or URI under which the rule's server offers it."""
        kind, names = component._category, {key}
        if isinstance(component, Resource):
            names.add(component.name)
        keys = {f"{kind}:{key}", f"{kind}:{key}@{component.version or ''}"}
        criteria = (
            (self.names, names),
            (self.keys, keys),
            (self.tags, component.tags),
            (self.components, {kind}),
        )
        return all(
            wanted is None or not actual.isdisjoint(wanted)
            for wanted, actual in criteria
        )


def namespaced(component: Component, key: str, namespace: str | None) -> str:
    """A component's name or URI in the server on which its own is mounted."""
    if not namespace:
        return key
    if isinstance(component, Resource):
        return key.replace("://", f"://{namespace}/", 1)
    return f"{namespace}_{key}"
