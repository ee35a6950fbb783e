"""Config files: our own layout, and the lists of servers that hosts keep.

`config_file.read_config` tells the layout by its keys, and reads any of them into one
`description.Config`. It starts nothing, and imports none of the user's code:
`_server/from_config.py` makes a server of the description, and `_server/reloading.py`
applies the difference of two.

To add a key to our own layout, add it to the types in `layout`, and run
`python -m tests.config.test_schema` to write the JSON Schema again. To support another
host, add its keys to `host_file`, what it can forbid to `restrictions`, and its ways
to write a variable to `variables`.
"""
