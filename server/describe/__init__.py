"""The server half of `describe`: the table that opens a clinical paper."""
