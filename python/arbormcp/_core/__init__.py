"""From a frame to its reply, whatever carried it."""
