"""The client half of the supervised workload."""
