"""A round of training, as the server plays it."""
