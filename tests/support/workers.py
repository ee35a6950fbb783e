"""Reaches a chosen worker of a server that has a tool named `pid`."""

from contextlib import ExitStack, contextmanager

from tests.support import Web, call, text_of, wait_until


@contextmanager
def on_each_worker(web, count=2):
    """A client for each: a connection stays with the worker that has accepted it."""
    clients = {}
    with ExitStack() as stack:

        def has_all():
            client = Web(web.child, web.port)
            stack.callback(client.close)
            clients.setdefault(text_of(client.ask(call("pid")).json()), client)
            return len(clients) == count

        wait_until(has_all, "a connection to each worker")
        yield tuple(clients.values())
