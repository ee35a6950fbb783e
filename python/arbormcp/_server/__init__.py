"""Assembly: the `Server`, and putting one run of it together."""
