"""Tool search, for catalogues too large for a model's context."""
