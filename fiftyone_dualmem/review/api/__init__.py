"""The public functions that build, search and review the queue."""
