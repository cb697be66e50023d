"""Joining any model to any compiler that takes it."""
