"""Keeps a path that programs written against release 1 import."""
