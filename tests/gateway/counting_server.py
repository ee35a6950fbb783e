"""A server that keeps state."""

from itertools import count

from arbormcp import Server

server = Server("counting")
numbers = count(1)


@server.tool
async def number() -> int:
    """How often this has been called."""
    return next(numbers)


if __name__ == "__main__":
    server.run()
