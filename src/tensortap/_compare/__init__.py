"""Comparing two models that should compute the same."""
