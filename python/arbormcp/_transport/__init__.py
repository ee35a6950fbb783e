"""Carries frames between clients and the engine."""
