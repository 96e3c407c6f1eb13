"""Runs a user's own Flower app, unchanged, on fedlab's engines."""
