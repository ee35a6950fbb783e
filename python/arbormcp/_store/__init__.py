"""What workers share: records, counters and broadcasts."""
