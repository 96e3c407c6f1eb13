"""Validation that can be published, for every workload that predicts. Start at `predictor.py`."""
