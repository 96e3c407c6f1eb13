"""The server half of the supervised workload."""
