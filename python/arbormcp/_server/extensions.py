"""The ways in to optional extensions. Each imports its extension when first used."""

from arbormcp._core.engine.engine import Engine
from arbormcp._core.methods.seams import Extension


def routes(engine: Engine) -> Extension:
    from arbormcp._extensions.routes import Routes

    return Routes(engine)
