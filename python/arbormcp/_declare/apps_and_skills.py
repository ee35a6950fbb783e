"""`app` and `skills`: declarations that take content in place of a function."""

import os
from collections.abc import Collection
from typing import Unpack

from .definitions import CacheScope, Definition
from .node import ServerNode
from .options import Options


class AppOptions(Options, total=False):
    """What `Server.app` takes."""

    connect: Collection[str]
    assets: Collection[str]
    frames: Collection[str]
    base_uris: Collection[str]
    permissions: Collection[str]
    domain: str
    border: bool
    cache_ttl: float
    cache_scope: CacheScope


class FileDeclarations:
    """For servers and plugins."""

    _node: ServerNode

    def _register(self, *definitions: Definition) -> None:
        self._node.registry.add(*definitions)

    def app(
        self, uri: str, page: str | os.PathLike[str], **options: Unpack[AppOptions]
    ) -> str:
        """Declare a page that hosts show for a tool, and give its URI for `app=`.

        `page` is HTML, or a `Path` that is read now. The page reaches no network but
        the origins that the options name. Raises `DefinitionError`.
        """
        self._register(self._node.file_builders.page(uri, page, options))
        return uri

    def skills(
        self, directory: str | os.PathLike[str], *, scopes: Collection[str] = ()
    ) -> None:
        """Serve each folder in `directory` that has a SKILL.md. All is read now.

        Raises `DefinitionError` for a malformed skill, for a link that leaves the
        directory, and without the `skills` extra.
        """
        self._register(*self._node.file_builders.skills(directory, scopes))
