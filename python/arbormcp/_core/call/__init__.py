"""Running one handler."""
