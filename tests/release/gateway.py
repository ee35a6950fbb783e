"""A gateway in front of `server.py`. It runs on releases and on today's code."""

import os
import sys
from pathlib import Path

from arbormcp import Remote, Server

passed_on = "PYTHONPATH", "MCP_STATE_KEY", "MCP_ANSWER_TIMEOUT"
env = {name: os.environ[name] for name in passed_on if name in os.environ}
command = [sys.executable, Path(__file__).with_name("server.py")]

server = Server("old gateway")
server.mount(Remote(command, env=env, required=True))

if __name__ == "__main__":
    server.run()
