"""A gateway in front of the `jobs_server.py` at `$JOBS_URL`."""

import os

from arbormcp import HTTPConfig, Remote, Server
from arbormcp.auth import Principal

server = Server("front")
server.mount(Remote(os.environ["JOBS_URL"], auth="secret-of-front", required=True))

if __name__ == "__main__":
    server.run(http=HTTPConfig(auth=lambda headers: Principal("ada")))
