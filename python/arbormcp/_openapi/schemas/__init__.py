"""From the schemas of a document to those that are published and enforced."""
