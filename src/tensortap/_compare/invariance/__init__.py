"""Holding a model to itself in a batch, with padding and with a cache."""
