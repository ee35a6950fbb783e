"""Retry with exponential backoff. Times are in seconds."""

from arbormcp._support.failures import is_retryable
from arbormcp._support.retry import Attempt, Backoff, retry

__all__ = ["Attempt", "Backoff", "is_retryable", "retry"]
