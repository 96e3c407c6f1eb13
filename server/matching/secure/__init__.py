"""The server's side of the secure mode. docs/secure-matching.md numbers the steps."""
