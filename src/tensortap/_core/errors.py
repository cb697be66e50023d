"""The errors that tensortap raises on purpose."""


class Error(Exception):
    """Any deliberate error. Its message names the cause and, where there is one, the remedy."""
