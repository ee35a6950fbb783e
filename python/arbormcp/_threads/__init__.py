"""Runs users' plain functions off the event loop.

anyio's threads cannot be pinned to one, and outlive the server that used them.
"""
