"""Identifying callers."""
