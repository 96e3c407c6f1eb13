"""The server half of gradient-boosted trees."""
