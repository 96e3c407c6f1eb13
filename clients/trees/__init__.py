"""The client half of gradient-boosted trees."""
