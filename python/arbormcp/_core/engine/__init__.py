"""Dispatching calls, and draining them at shutdown."""
