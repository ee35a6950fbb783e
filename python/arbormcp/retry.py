"""Retry with exponential backoff. Times are in seconds."""

from arbormcp._support.retry import Attempt, Backoff, is_retryable, retry

__all__ = ["Attempt", "Backoff", "is_retryable", "retry"]
