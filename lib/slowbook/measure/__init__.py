"""Arms, environments, launching, scheduling and statistics."""
