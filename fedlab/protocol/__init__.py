"""Experiments, their two halves, calls and checkpoints. It knows nothing of learning."""
