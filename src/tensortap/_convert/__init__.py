"""Conversions of a model into the format that a compiler accepts."""
