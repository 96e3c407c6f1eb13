"""The server half of `glm`, and what it shares with that of `survival`."""
