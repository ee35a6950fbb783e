"""Calls MCP servers, for `arbormcp.Client`, the command line and the gateway.

There are three layers. The gateway uses the lower two, and so keeps results as bytes.

    calls, changes, results   The typed methods: `call_tool`, `listen`, `Task`.
    call_rounds, answers      One call: its `input_required` rounds, and its task,
    task_polling              which is polled to its end.

    connection                One request: its id, `_meta`, time-out and outcome.
    negotiation               The handshake, which settles the revision.
    inbox, cancelled_calls    Whom a server's notification or question is for.
    subscriptions             `subscriptions/listen`, or a session's subscriptions.

    transport                 The protocol that each of these implements:
    stdio/                    a child process, under a small supervising process;
    http/                     Streamable HTTP, or HTTP+SSE as a fallback;
    arbormcp._in_process      a `Server` in this event loop.

`oauth/` holds the `httpx.Auth` classes that sign in. A new transport is a class with
the methods of `transport.Transport`, chosen in `transport_for` by the `remote.Remote`,
which must accept its address, as must `_config`. If its requests share one stream,
`dispatch.Dispatcher` sorts what comes back.

The path of `await client.call_tool("add", {...})`:

1. `BaseClient.call_tool` encodes the arguments, and makes a `CallRounds`.
2. `Connection.request` makes a `PendingRequest`, kept in `Inbox.open` until it ends.
3. `Transport.round_trip` sends it and waits. Every other message goes to `Inbox.route`.
   Progress and logs are heard in the caller's task, in order and before the reply. A
   session's question is answered in a task of its own, so that reading goes on.
4. If the result is `input_required`, `CallRounds` answers it and goes back to step 2.
   If it is a task, a `TaskPoller` waits for the task's result.
5. `results.call_result` turns the result into a `CallResult`.

Two rules hold throughout. `ConnectionFailed.may_have_run` is false only if no part of
the call can have had an effect. And a call is sent again only when the server certainly
refused it unrun: for a forgotten session, a missing `Mcp-Param-*` header, a redirect
or a token.
"""
