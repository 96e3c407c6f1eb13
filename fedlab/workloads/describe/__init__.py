"""The settings of `describe`."""
