"""Contracts: a record of what a server offers, and the changes that break it."""
