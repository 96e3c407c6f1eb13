"""What a real site checks before anything is read or sent."""
