"""The server half of `survival`."""
