"""What several floors need, and none owns: settings, files, retries, signing."""
