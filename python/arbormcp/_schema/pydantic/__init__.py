"""The shape of a type that pydantic reads and writes. Imported only if one is used.

`pydantic_dump` stands outside this package, since it works without importing pydantic.
"""
