"""From `--inputs`, `--input-shapes` and `--seed` to a call of the model."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensortap._cli.inputs import fitting, signatures
from tensortap._cli.inputs.files import Given
from tensortap._core import arrays, decoders
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.inputs import InputSpec
from tensortap._core.subject import Call
from tensortap._core.text import listing
from tensortap._pipeline.choice import format_of

_MOST_ELEMENTS = 2**28
_OPEN_LENGTH = 2  # compilers treat 0 and 1 specially


class Prepared(NamedTuple):
    """A call that the command line has put together."""

    call: Call
    notes: tuple[str, ...] = ()  # which inputs were cast or generated
    origins: tuple[str, ...] = ()  # of each input that did not come with the model


def prepare(
    model: Any,
    example: Any,
    given: Sequence[Given],
    shapes: Mapping[str | None, tuple[int, ...]],
    seed: int,
) -> Prepared:
    if not (given or shapes) and (example is not None or not signatures.declares_inputs(model)):
        return Prepared(Call.of(example, None))
    signature = signatures.of(model, None if example is None else Call.of(example, None), given)
    specs = {spec.name: spec for spec in signature.specs}
    notes: list[str] = []
    symbols: dict[str, int] = {}
    named, origins = {}, []
    for name, item in fitting.assign(given, signature.specs).items():
        named[name] = fitting.conform(item, specs[name], notes)
        fitting.check_shape(named[name].shape, specs[name], item.path, symbols)
        origins.append(f"{name} {arrays.describe(named[name])} from {item.path}")
        is_as_saved = arrays.describe(item.content) == arrays.describe(named[name])
        if is_as_saved and arrays.is_tensor(item.content) and format_of(model) == "PyTorch":
            named[name] = item.content  # with its strides, on which a fault may depend

    if not shapes:
        named |= decoders.implied(named, signature.specs)
    wanted = _by_name(shapes, signature.specs)
    for name, shape in wanted.items():
        fitting.check_shape(shape, specs[name], "--input-shapes", symbols)
        if name in named and named[name].shape != shape:
            raise Error(f"--inputs and --input-shapes give {name!r} two shapes. Leave one out.")
    lacking = {
        name: wanted[name]
        if name in wanted
        else _choose_shape(spec, symbols, signature.examples.get(name))
        for name, spec in specs.items()
        if name not in named and (name in wanted or not spec.optional)
    }
    _require_affordable(lacking)
    made = {name: generate(specs[name], shape, seed) for name, shape in lacking.items()}
    if described := [f"{name} {arrays.describe(array)}" for name, array in made.items()]:
        origins.extend(f"{each} generated" for each in described)
        listed = listing(described)
        notes.append(f"Inputs were generated with seed {seed}: {listed}. --inputs gives real ones.")
    return Prepared(signature.call(named | made), tuple(notes), tuple(origins))


def _by_name(
    shapes: Mapping[str | None, tuple[int, ...]], specs: Sequence[InputSpec]
) -> dict[str, tuple[int, ...]]:
    required = [spec for spec in specs if not spec.optional] or specs
    named = {}
    for name, shape in shapes.items():
        if name is None and len(required) != 1:
            raise Error(f"--input-shapes needs the name of an input. {fitting.takes(specs)}")
        if name is not None and all(name != spec.name for spec in specs):
            raise Error(
                f"--input-shapes gives {name!r}, but no input has that name. {fitting.takes(specs)}"
            )
        named[required[0].name if name is None else name] = shape
    return named


def _choose_shape(
    spec: InputSpec, symbols: Mapping[str, int], example: tuple[int, ...] | None
) -> tuple[int, ...]:
    if spec.shape is None:
        raise Error(
            f"The model does not say what rank its input {spec.name!r} has. "
            f"Give --input-shapes '{spec.name}:[...]' or --inputs."
        )
    fallbacks = example or (_OPEN_LENGTH,) * len(spec.shape)
    return tuple(
        length if isinstance(length, int) else _size_of(length or "", symbols, fallback)
        for length, fallback in zip(spec.shape, fallbacks, strict=True)
    )


def _size_of(dimension: str, symbols: Mapping[str, int], fallback: int) -> int:
    """An exporter may name a dimension as a sum of others, like `past + length`."""
    if dimension in symbols or not re.fullmatch(r"\w+( *\+ *\w+)+", dimension):
        return symbols.get(dimension, fallback)
    terms = map(str.strip, dimension.split("+"))
    return sum(int(x) if x.isdecimal() else symbols.get(x, _OPEN_LENGTH) for x in terms)


def _require_affordable(shapes: Mapping[str, tuple[int, ...]]) -> None:
    sizes = {name: math.prod(filter(None, shape)) for name, shape in shapes.items()}
    if sum(sizes.values()) > _MOST_ELEMENTS:
        name = max(sizes, key=sizes.__getitem__)
        raise Error(
            f"The input {name!r} of shape {list(shapes[name])} is too large to generate: the "
            f"limit is {_MOST_ELEMENTS:,} elements in all. Make it smaller, or give --inputs."
        )


def generate(spec: InputSpec, shape: tuple[int, ...], seed: int) -> Array:
    # Seeded by name too, so that giving one input does not change the others.
    random = np.random.default_rng([seed, zlib.crc32(spec.name.encode(errors="replace"))])
    dtype = spec.dtype
    if dtype.kind in "OSU":
        raise Error(f"The input {spec.name!r} is text, which cannot be generated. Give --inputs.")
    if dtype.kind == "c":
        return np.asarray(random.standard_normal(shape) + 1j * random.standard_normal(shape), dtype)
    if arrays.float_info(dtype) is not None:
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    if dtype.name in ("int8", "uint8"):  # pixels and quantized data
        bounds = np.iinfo(dtype)
        return np.asarray(random.integers(bounds.min, bounds.max, shape, dtype, endpoint=True))
    # Wider integers are mostly indices and masks, for which only 0 and 1 are always valid.
    return np.asarray(random.integers(0, 2, shape, np.int8), dtype)
