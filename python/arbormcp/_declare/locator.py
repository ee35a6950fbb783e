"""Finds the resource or template that answers a URI, however that is spelt."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

from msgspec.structs import replace

from .definitions import Resource, Template
from .uris import (
    MAX_URI_LENGTH,
    Values,
    likeness,
    normalize,
    query_likeness,
    with_lower_host,
)

Located = tuple[Resource, Values]


class _TemplateIndex:
    """Templates by their fixed beginning, so that a URI is tried against few."""

    def __init__(self) -> None:
        self.by_prefix: dict[str, dict[Template, int]] = {}
        self._lengths: Counter[int] = Counter()
        self._numbers = count()

    def add(self, prefix: str, template: Template) -> None:
        self.by_prefix.setdefault(prefix, {})[template] = next(self._numbers)
        self._lengths[len(prefix)] += 1

    def remove(self, prefix: str, template: Template) -> None:
        del self.by_prefix[prefix][template]
        if not self.by_prefix[prefix]:
            del self.by_prefix[prefix]
        self._lengths -= Counter([len(prefix)])

    def candidates(self, text: str) -> list[Template]:
        """Those whose prefix `text` has, in the order in which they were added."""
        found: dict[Template, int] = {}
        for length in tuple(self._lengths):
            if group := self.by_prefix.get(text[:length]):
                found |= group
        return sorted(found, key=found.__getitem__) if len(found) > 1 else [*found]


class Locator:
    """An index of resources and templates. Another thread may change it meanwhile."""

    def __init__(self) -> None:
        self._resources: dict[str, Resource] = {}  # by normalized URI
        self._by_lower_host: dict[str, list[Resource]] = {}
        self._templates = _TemplateIndex()
        # Those with scopes, tags or `visible=`; the resources by their `likeness`.
        self._guarded_resources: dict[str, list[Resource]] = {}
        self._guarded_templates = _TemplateIndex()

    def rival_of(self, resource: Resource) -> Resource | None:
        """The resource that has the same URI in another spelling."""
        if isinstance(resource, Template):
            return None
        return self._resources.get(normalize(resource.uri))

    def add(self, resource: Resource) -> None:
        """Index a resource that has no rival, or a template."""
        if isinstance(resource, Template):
            for index, prefix in self._indexes(resource):
                index.add(prefix, resource)
            return
        self._resources[normalize(resource.uri)] = resource
        for groups, key in self._groups(resource):
            groups.setdefault(key, []).append(resource)

    def remove(self, resource: Resource) -> None:
        """Undo `add`."""
        if isinstance(resource, Template):
            for index, prefix in self._indexes(resource):
                index.remove(prefix, resource)
            return
        del self._resources[normalize(resource.uri)]
        for groups, key in self._groups(resource):
            groups[key].remove(resource)
            if not groups[key]:
                del groups[key]

    def _indexes(self, template: Template) -> Iterator[tuple[_TemplateIndex, str]]:
        yield self._templates, template.template.prefix
        if _is_guarded(template):
            yield self._guarded_templates, template.template.alike_prefix

    def _groups(
        self, resource: Resource
    ) -> Iterator[tuple[dict[str, list[Resource]], str]]:
        uri = normalize(resource.uri)
        yield self._by_lower_host, with_lower_host(uri)
        if _is_guarded(resource):
            yield self._guarded_resources, likeness(uri)

    def locate(self, uri: str) -> Located | None:
        """What answers `uri`, with the values of a template's variables."""
        if len(uri) > MAX_URI_LENGTH:
            return None
        uri = normalize(uri)
        resource = self._resources.get(uri)
        if resource is not None:
            return resource, {}
        found = self._narrowest(uri)
        if found is not None:
            if not (self._guarded_resources or self._guarded_templates.by_prefix):
                return found
            template, values = found
            for guard in self._guards(uri, template):
                template = _guarded_by(template, guard)
            return template, values
        alike = tuple(self._by_lower_host.get(with_lower_host(uri), ()))
        if len(alike) == 1:
            return alike[0], {}
        return None

    def _narrowest(self, uri: str) -> tuple[Template, Values] | None:
        """The first that matches, unless it would hide a later one altogether."""
        best = None
        for candidate in self._templates.candidates(uri):
            values = candidate.template.match_normal(uri)
            if values is None:
                continue
            if best is None or candidate.template.is_narrower_than(best[0].template):
                best = candidate, values
        return best

    def _guards(self, uri: str, answering: Template) -> list[Resource]:
        """The guarded definitions that the template's handler may take `uri` for."""
        alike = likeness(uri)
        guards = [
            resource
            for resource in tuple(self._guarded_resources.get(alike, ()))
            if query_likeness(resource.uri) <= query_likeness(uri)
        ]
        for other in self._guarded_templates.candidates(alike):
            template = other.template
            if other is answering or not template.resembles(alike):
                continue
            if template.match_normal(uri) is not None:
                continue  # It had its turn: this is no other spelling.
            # One that resembles all of the answering template was declared beside it.
            if not template.resembles(likeness(answering.template.sample)):
                guards.append(other)
        return guards


def _guarded_by(template: Template, guard: Resource) -> Template:
    """A copy that asks of the caller what both definitions ask."""
    tests = [one.visible for one in (template, guard) if one.visible is not None]

    def visible(ctx: Any) -> bool:
        return all(test(ctx) for test in tests)

    return replace(
        template,
        scopes=template.scopes | guard.scopes,
        visible=visible if tests else None,
        lookalikes=(*template.lookalikes, guard),
        cache_scope="private",
    )


def _is_guarded(resource: Resource) -> bool:
    return bool(resource.scopes or resource.tags or resource.visible is not None)
