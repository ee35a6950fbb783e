"""Warnings at start, for set-ups that work but will surprise their author."""

import os
import sys

from arbormcp._core.engine.engine import Engine
from arbormcp._log.logger import get_logger
from arbormcp._store.store import MissingStore
from arbormcp._support.spelling import misspelt_variables

NOTHING_DECLARED = (
    "The server declares nothing: no tool, resource or prompt. If another module "
    "declares them, it was never imported. Import it after the server is created."
)

log = get_logger("arbormcp")


def warn_of_misspellings() -> None:
    for sentence in misspelt_variables():
        log.warning("%s", sentence)


def warn_of_gaps(engine: Engine, *, has_keys: bool) -> None:
    """For our own HTTP hosts: what several processes cannot do together."""
    if engine.options.is_serverless:
        if not has_keys:
            log.warning(
                "Without MCP_STATE_KEY, a server on AWS Lambda gives no session ids, "
                "and each instance refuses answers to the questions of the others"
            )
        if not engine.store.shared:
            log.warning(
                "Without MCP_STORE_URL, a server on AWS Lambda asks again for a "
                "confirmation that reaches another instance"
            )
    elif isinstance(engine.store, MissingStore):
        log.warning(
            "Without MCP_STORE_URL, workers refuse tasks, subscriptions and questions "
            "in sessions"
        )
    elif engine.store.shared and not has_keys:
        log.warning(
            "Without MCP_STATE_KEY, other replicas refuse this one's sessions and "
            "questions"
        )


def warn_of_foreign_workers(engine: Engine, *, has_keys: bool) -> None:
    """For someone else's host, which does not tell us how many processes it runs."""
    if engine.options.is_serverless:
        warn_of_gaps(engine, has_keys=has_keys)
    elif not has_keys and (engine.store.shared or _may_be_a_worker()):
        log.warning(
            "Without MCP_STATE_KEY, each worker refuses the sessions and questions of "
            "the others. Set it, and MCP_STORE_URL for tasks and subscriptions"
        )


def _may_be_a_worker() -> bool:
    """uvicorn, hypercorn and granian use `multiprocessing`. gunicorn forks by hand."""
    concurrency = os.environ.get("WEB_CONCURRENCY", "").strip()
    multiprocessing = sys.modules.get("multiprocessing")
    return (
        (concurrency.isdecimal() and int(concurrency) > 1)
        or (
            multiprocessing is not None and multiprocessing.parent_process() is not None
        )
        or not {"gunicorn.arbiter", "granian"}.isdisjoint(sys.modules)
    )


def warn_if_empty(engine: Engine) -> None:
    """Once every plugin has registered. What a remote server has may come later."""
    has_remotes = any(node.remotes for node in engine.node.family())
    if not has_remotes and next(iter(engine.registry.all()), None) is None:
        log.warning("%s", NOTHING_DECLARED.rstrip("."))


def warn_of_double_import(server: object) -> None:
    """`from main import server`, in a module that `python main.py` imports.

    That runs the script a second time, and declares on a server that nobody serves.
    """
    main = sys.modules.get("__main__")
    path = getattr(main, "__file__", None)
    if path is None or not any(value is server for value in vars(main).values()):
        return
    for name, module in tuple(sys.modules.items()):
        variables = getattr(module, "__dict__", {})
        # multiprocessing has `__main__` under a second name.
        if module is not main and variables.get("__file__") == path:
            log.warning(
                "%s was imported twice, as __main__ and as %s, so what other modules "
                "declare on %s's server is not served. Create the server in a module "
                "of its own, or start it with `arbormcp run`",
                os.path.basename(path),
                name,
                name,
            )
