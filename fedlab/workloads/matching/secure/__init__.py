"""The secure mode: what the holders and the server both know. See docs/secure-matching.md."""
