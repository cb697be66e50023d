"""Recordings: their format on disk, and writing, reading and comparing them."""
