"""TinyTrain: each client trains the channels that matter to it, within its budgets."""
