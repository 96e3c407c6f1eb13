"""The client half of `survival`."""
