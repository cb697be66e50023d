"""See inside a compiled model, and find the step that goes wrong."""

from tensortap._core.errors import Error

__all__ = ["Error"]
