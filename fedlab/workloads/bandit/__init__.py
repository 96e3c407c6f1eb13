"""What both halves of the bandit workload, and a trained policy, have in common."""
