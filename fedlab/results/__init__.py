"""Reads a run back: its metrics, its model and its policy."""
