"""Tools from an OpenAPI document, for `Server.from_openapi`.

`importer` drives the import. `loading` reads the document, `references` follows its
`$ref`s, and `parts` reads values whose type cannot be trusted. `operations` gives each
operation in the form of OpenAPI 3, and `naming` gives it a tool's name. `schema_graph`
converts its schemas, and `request` lays its parameters and body out as arguments. The
tool is an ordinary definition, so the core guards it as it does any other.

A `tools/call` then goes through:

1. `schema_views`, which checks and repairs the arguments;
2. `tools.OperationCaller`, the handler, which asks `credentials` for the secrets of the
   server or of this caller;
3. `request`, which writes each argument in its place, with `parameters` and `bodies`;
4. an HTTP session from `upstreams`, over the network or within this process;
5. `responses`, which turns the HTTP response into a result or an error.

Common slips in a document are read as they were meant: comments in JSON, a path that is
written twice, `/pets/:id`, Swagger's parameters in OpenAPI 3, numbers and flags in
quotes, `required: true` on a property, and `enum` on an array. A broken reference
inside a schema gets a warning, and that part then takes any value.
"""
