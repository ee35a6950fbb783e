"""A gateway to the servers that REMOTES names: JSON, with `Remote`'s arguments by
namespace. The empty namespace is none. Those of `mount` go under "mount"."""

import json
import os

from arbormcp import Remote, Server

server = Server("gateway")
for namespace, options in json.loads(os.environ["REMOTES"]).items():
    mounting = options.pop("mount", {})
    server.mount(Remote(**options), namespace or None, **mounting)

if __name__ == "__main__":
    server.run()
