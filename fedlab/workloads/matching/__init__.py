"""Graph matching: its settings, and what the parties, the server and the referee share."""
