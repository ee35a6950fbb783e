"""A gateway in front of the `jobs_server.py` at `$JOBS_URL`, or of a child."""

import os
import sys
from pathlib import Path

from arbormcp import HTTPConfig, Remote, Server
from arbormcp.auth import Principal

server = Server("front")
if url := os.environ.get("JOBS_URL"):
    server.mount(Remote(url, auth="secret-of-front", required=True))
else:
    command = [sys.executable, str(Path(__file__).with_name("jobs_server.py"))]
    names = "JOBS", "XDG_STATE_HOME", "LOCALAPPDATA", "MCP_GRACE_PERIOD"
    server.mount(Remote(command, env={name: os.environ[name] for name in names}))

if __name__ == "__main__":
    server.run(http=HTTPConfig(auth=lambda headers: Principal("ada")))
