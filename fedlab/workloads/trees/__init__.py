"""Gradient-boosted trees: the settings, the bins and the model, which both halves share."""
