"""Helpers that know nothing of the protocol: settings, retries, pages, signing."""
