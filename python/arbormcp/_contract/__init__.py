"""Contracts: a server's listing saved as a file, and what has changed since.

`file` reads and writes one. `changes` compares two, entry by entry, and leaves each
pair of schemas to `schema_changes`. That links both into graphs (`schemas`), asks
`subschema` to prove that one accepts all that the other does, and puts what is unproved
into words. `host_warnings` looks at a single listing, for what hosts refuse.

Everything here works on listings as JSON data, wherever they came from.
"""
