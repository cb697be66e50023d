"""The errors that tensortap raises on purpose."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from tensortap._core import devices

_PACKAGE = str(Path(__file__).parents[1])
# Native code that we call raises other errors, and has no frame that would tell it from ours.
_MISTAKES = (AssertionError, AttributeError, LookupError, NameError, TypeError)

_OUT_OF_MEMORY = re.compile("|".join(kind.out_of_memory for kind in devices.TYPES.values()))

# Each is told of every failure of our own that a running program was kept from.
internal_listeners: list[Callable[[BaseException], None]] = []


class Error(Exception):
    """Any deliberate error. Its message names the cause and, where there is one, the remedy."""


class Unrepeatable(Error):
    """A model does what must not be done twice. `action` completes "..., since it"."""

    def __init__(self, action: str) -> None:
        super().__init__(
            f"The model was not run, since it {action}. That would be repeated by each run, or the "
            "model is not deterministic. Do it outside the model, or use `tensortap check SCRIPT`, "
            "which makes each call only once."
        )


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
    """PyTorch raises a `RuntimeError` for it: of a class of its own, or a plain one."""
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or _OUT_OF_MEMORY.search(str(error)) is not None


def first_line(error: BaseException) -> str:
    """A foreign exception in one line, for use inside a message of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0][:300] if lines else ""
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}".rstrip(": ")


def reason(error: BaseException) -> str:
    """Why some work with a compiler or a model failed: their message, unless the bug is ours."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    is_ours = isinstance(error, _MISTAKES) and any(x.startswith(_PACKAGE) for x in files[-1:])
    return described(error) if is_ours else first_line(error)


def described(error: BaseException) -> str:
    """A failure of our code inside a running program, which goes on. A bug has its traceback."""
    if isinstance(error, Error) or is_out_of_memory(error):
        return first_line(error).rstrip(".")
    for listener in internal_listeners:
        listener(error)
    return "an internal error of tensortap:\n" + "".join(traceback.format_exception(error)).rstrip()
