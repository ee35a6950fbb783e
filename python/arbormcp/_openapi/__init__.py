"""Tools from an OpenAPI document.

`importer` drives the rest: `document` reads operations, `schemas` says what their
arguments may be, `request` writes the arguments as HTTP, and `replies` reads the
answer.
"""
