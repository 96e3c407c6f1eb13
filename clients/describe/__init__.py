"""The client half of `describe`."""
