"""The folder through which workers share their metrics.

Apart from `metrics.py`, since prometheus_client reads its variable when imported.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


@contextmanager
def folder_for_workers() -> Iterator[None]:
    """Workers that start within this inherit a new one, so each run counts from 0."""
    given = os.environ.get(FOLDER_VARIABLE)
    with TemporaryDirectory(prefix="arbormcp-metrics-", dir=given or None) as folder:
        os.environ[FOLDER_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[FOLDER_VARIABLE]
            if given is not None:
                os.environ[FOLDER_VARIABLE] = given
