"""From Python types to JSON Schemas, and between JSON and values. No I/O."""
