"""The web pages that arbormcp shows to people, whoever serves them.

`layout` builds a page, `messages` has the requests and responses, and `loopback` serves
pages on this machine. None of them loads an HTTP server or client library, so a stdio
server can use them.
"""
