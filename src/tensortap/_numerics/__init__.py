"""Fault or rounding: measuring differences, and deriving how large they may be."""
