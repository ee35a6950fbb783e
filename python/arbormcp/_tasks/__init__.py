"""The tasks extension: calls that outlive their request."""
