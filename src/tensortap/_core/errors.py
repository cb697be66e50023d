"""The errors that tensortap raises on purpose."""

import contextlib
from collections.abc import Callable, Iterator


class Error(Exception):
    """Any deliberate error. Its message names the cause and, where there is one, the remedy."""


@contextlib.contextmanager
def reworded(describe: Callable[[Exception], Error]) -> Iterator[None]:
    """Raise what `describe` makes of a foreign exception. Ours pass as they are."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise describe(error) from error


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch raises a `RuntimeError` for it: of a class of its own on a GPU, plain on a CPU."""
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or "can't allocate memory" in str(error)


def first_line(error: BaseException) -> str:
    """A foreign exception in one line, for use inside a message of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0][:300] if lines else ""
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}".rstrip(": ")
