"""From a file, a URL or a dict to operations in the form of OpenAPI 3."""
