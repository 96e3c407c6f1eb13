"""The server halves of the bandit workloads, online and on logs."""
