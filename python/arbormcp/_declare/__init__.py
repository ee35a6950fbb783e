"""From decorated functions to frozen definitions: no I/O and no event loop.

`decorators` takes a function and its `options`, and `builders` makes one of the
`definitions` of them. That goes into the `registry` of a server's `node`. Its
parameters are read by `arguments` or supplied by `injection`, and `results` and
`truncation` write what it returns. `mount_policy` rewrites a definition for the server
that mounts it.
"""
