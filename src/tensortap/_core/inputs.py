"""The inputs that a model declares, and holding the arguments of a call to them."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.errors import Error, first_line
from tensortap._core.subject import Call
from tensortap._core.text import counted, listing


@dataclass(frozen=True)
class InputSpec:
    """What a model says about one of its inputs."""

    name: str
    dtype: np.dtype[Any]
    # An open dimension is its symbol, or None where it has none. The shape is None if the rank is.
    shape: tuple[int | str | None, ...] | None
    optional: bool = False

    def require_shape(self, shape: Sequence[int], origin: str = "") -> None:
        """`origin` completes "The input 'x'", as in " from x.npy"."""
        if self.shape is None:
            return
        wanted = listing(["?" if size is None else str(size) for size in self.shape], 32)
        found = f"The input {self.name!r}{origin} has shape {list(shape)}, but the model takes"
        if len(shape) != len(self.shape):
            raise Error(f"{found} [{wanted}]: rank {len(self.shape)}, not {len(shape)}.")
        for axis, size in enumerate(self.shape):
            if isinstance(size, int) and size != shape[axis]:
                raise Error(f"{found} [{wanted}]: axis {axis} must have size {size}.")

    def conform(self, value: Any) -> Array:
        """A user's argument as a contiguous NumPy array. Only Python's numbers are converted."""
        name, dtype = self.name, self.dtype
        is_typed = not arrays.is_foreign(value) and arrays.is_array(value)
        try:
            array = arrays.to_numpy(value) if is_typed else np.asarray(value)
        except ValueError as error:
            raise Error(f"The input {name!r} is not an array: {first_line(error)}") from error
        if dtype.kind == "O" and array.dtype.kind in "OSU":
            array = array.astype(str).astype(object)
        elif not is_typed:
            if array.dtype.kind not in "biufc":
                raise Error(f"The input {name!r} must be an array, not a {type(value).__name__}.")
            # Python's numbers have no width of their own.
            if arrays.float_info(dtype) is not None or np.array_equal(array.astype(dtype), array):
                array = array.astype(dtype)
        if array.dtype.name != dtype.name:
            raise Error(
                f"The input {name!r} is {array.dtype.name}, but the model takes {dtype.name}. "
                f"Convert it to {dtype.name}."
            )
        self.require_shape(array.shape)
        return np.asarray(array, dtype, order="C")


def bind(call: Call, names: Sequence[str], optional: Container[int]) -> dict[int, Any]:
    """The arguments of a call by their positions in `names`. Some positions may be left out."""
    takes = f"The model takes: {listing(names) or 'no input'}."
    if len(call.args) > len(names):
        raise Error(f"Too many inputs: got {counted(len(call.args), 'array')}. {takes}")
    given = dict(enumerate(call.args))
    for name, value in call.kwargs.items():
        if name not in names:
            raise Error(f"No input is named {name!r}. {takes}")
        if names.index(name) in given:
            raise Error(f"The input {name!r} is given both by position and by name.")
        given[names.index(name)] = value
    for position, name in enumerate(names):
        if given.get(position) is None and position not in optional:
            raise Error(f"The input {name!r} is missing. {takes}")
    return {position: value for position, value in given.items() if value is not None}
