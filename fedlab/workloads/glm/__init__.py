"""Regression tables: formulas, design matrices and Newton's method. `survival` builds on it."""
