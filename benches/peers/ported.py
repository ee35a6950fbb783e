"""The same tools on arbormcp.compat, in the dialect that BENCH_DIALECT names."""

import os

from arbormcp.compat import FastMCP
from benches.peers.tools import TOOLS

server = FastMCP("bench", dialect=os.environ["BENCH_DIALECT"])
for function in TOOLS:
    server.add_tool(function)

if __name__ == "__main__":
    server.run()
