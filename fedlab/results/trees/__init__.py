"""A finished run of gradient-boosted trees: its predictions, baselines and export."""
