"""Sends the model of a finished run to sites that did not train it."""
