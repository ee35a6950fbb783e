"""Serves other MCP servers as a part of this one, and supervises them.

`Server.mount` records a `Mount` for each `Remote`. For each run, the `Gateway` makes an
`Upstream` of each: a pool of connections, which holds one for all callers or one for
each principal. The entries of the server's lists become ordinary definitions, so the
core's gate applies scopes, middleware, confirmation and budgets as for any tool.

`mounted_servers` keeps the `Upstream`s in step with the mounts, which may change while
the server runs. `contracts` holds a server to its saved contract. `copies` keeps
several workers from splitting a server's state.

The path of one `tools/call`:

1. The core finds the `Tool`, which `definitions` built and `publishing` put in the
   registry. A tool that only this caller's connection lists comes from `gateway`.
2. The gate runs its handler, a method of `forwarding.Forwarder`.
3. `upstream` gives the caller's connection, and opens it if there is none.
   `supervision` keeps it alive, and `list_sync` keeps its lists up to date.
4. `relay.Relay` sends the request, and passes progress and logs back. A question
   goes to the caller through `questions`. If the caller's request has to end for that
   while the server's stays open, `suspended_calls` holds it until the retry.
5. `payloads` fits the result to the caller's revision, and `links` sees that each
   resource link leads back to the server that gave it.

A caller's subscription finds its connection in `watches`, and `subscriptions` makes it
at the server and brings the updates back. `other_workers` shares them among workers.
"""
