"""Private parts of the logging, retry, pagination and HTTP modules."""
