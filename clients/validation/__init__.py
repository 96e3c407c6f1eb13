"""A site scores the model of a finished run on all of its rows."""
