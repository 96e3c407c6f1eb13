"""Local training: the learner that runs a strategy, and the trainers that take its steps."""
