"""From a frame to a reply, for every transport and revision."""
