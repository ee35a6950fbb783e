"""Serves the document in BENCH_DOCUMENT against the mock in BENCH_UPSTREAM."""

import json
import os
import sys
from pathlib import Path

DOCUMENT = Path(os.environ["BENCH_DOCUMENT"])
UPSTREAM = os.environ["BENCH_UPSTREAM"]

if sys.argv[1:] == ["fastmcp"]:
    import httpx2
    from fastmcp import FastMCP

    client = httpx2.AsyncClient(base_url=UPSTREAM)
    server = FastMCP.from_openapi(json.loads(DOCUMENT.read_bytes()), client=client)
    server.run(show_banner=False, log_level="warning")
else:
    from arbormcp import Server

    Server.from_openapi(DOCUMENT, base_url=UPSTREAM).run()
