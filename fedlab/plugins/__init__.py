"""Settings, and the one loader of all code that an experiment names."""
