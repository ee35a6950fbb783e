"""The ways in to optional extensions. Each imports its extension when first used."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from arbormcp._core.engine.engine import Engine
from arbormcp._core.methods.extension import Extension
from arbormcp._declare.definitions import Definition


def page(
    uri: str, page: str | os.PathLike[str], options: Mapping[str, Any]
) -> Definition:
    from arbormcp._extensions.apps.pages import build_page

    return build_page(uri, page, options)


def skills(
    directory: str | os.PathLike[str], scopes: Collection[str]
) -> Sequence[Definition]:
    from arbormcp._extensions.skills.files import build_skills

    return build_skills(directory, scopes)


def routes(engine: Engine) -> Extension:
    from arbormcp._extensions.routes import Routes

    return Routes(engine)


def tool_search(engine: Engine) -> Extension:
    from arbormcp._extensions.search.extension import ToolSearch

    return ToolSearch(engine)
