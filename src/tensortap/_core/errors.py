"""The errors that tensortap raises on purpose."""


class Error(Exception):
    """Any deliberate error. Its message names the cause and, where there is one, the remedy."""


def first_line(error: BaseException) -> str:
    """A foreign exception in one line, for use inside a message of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0][:300] if lines else ""
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}".rstrip(": ")
