"""Comparing two recordings."""
