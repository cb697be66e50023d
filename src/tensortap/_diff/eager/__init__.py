"""Comparing two runs whose every operation was recorded."""
