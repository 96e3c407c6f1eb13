"""Rows of text: how they are read, and turned into tokens."""
