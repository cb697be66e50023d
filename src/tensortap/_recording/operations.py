"""The log of a run's operations, which `--eager` adds to a recording."""

from __future__ import annotations

import base64
import functools
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import xxhash

from tensortap._core.records import Line, Phase
from tensortap._numerics.joining import Shard
from tensortap._numerics.sketch import Sketch
from tensortap._recording import decoding
from tensortap._recording.decoding import Malformed

# The kinds that are not operators. A value enters a stretch as one of these three,
INPUT, EARLIER, STATE = "<input>", "<earlier>", "<state>"
# may be read in part, or be updated by an optimizer,
VIEW, STEP = "<view>", "<step>"
# and is a result as one of these.
LOSS, GRADIENT, LEFT = "<loss>", "<gradient>", "<left>"
# Without an optimizer, these are its results too.
OUTPUT, ACCUMULATED = "<output>", "<accumulated>"
# Among an operation's numbers: how it views its operands, where that is not as they were written.
ARRANGEMENT = "<arrangement>"

_PACKED = struct.Struct("<Q9d")
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True, eq=False)
class Site:
    """An operator or a compiled kernel, at one place in the program."""

    kind: str
    lines: tuple[Line, ...]
    module: str | None
    phase: Phase
    ops: tuple[str, ...] = ()  # those of a kernel
    is_builtin: bool = True  # so two runs with one release of torch have the same code for it


@dataclass(frozen=True)
class Collective:
    """One call of a collective: the ranks that take part, and how many they made before it."""

    ranks: str
    size: int
    number: int
    part: int  # which of the tensors that it writes


class Logged(NamedTuple):
    """One operation. Values are numbered from 0 in each stretch, in the order of the outputs."""

    site: Site
    inputs: Sequence[int]
    outputs: Sequence[Sketch]
    numbers: Mapping[str, Any]
    name: str | None  # of the parameter, the buffer or the result
    field: str | None  # of the optimizer's state for it
    draw: int | None  # a hash of the generator's state before it
    shard: Shard | None
    collective: Collective | None


class Stretch(NamedTuple):
    """Where the operations up to an optimizer's step lie in the log, or a part of very many."""

    start: int
    end: int
    iteration: int
    has_step: bool


def encoded(site: int, inputs: Sequence[int], outputs: Sequence[str] | None, **more: Any) -> str:
    """Without `outputs`, its one output is its first input."""
    made = "null" if outputs is None else f"[{','.join(outputs)}]"
    details = {key: x for key, x in more.items() if x}
    return f"[{site},{list(inputs)},{made},{_encode(details) if details else '{}'}]\n"


def packed(x: Sketch) -> str:
    parts = (part for number in (*x.flat, *x.columns) for part in (number.real, number.imag))
    text = base64.b64encode(_PACKED.pack(x.digest, x.norm, *parts)).decode()
    specials = f",{x.nans},{x.infinities}" if x.nans or x.infinities else ""
    return f'["{x.dtype}",{list(x.shape)},"{text}"{specials}]'


class Index:
    """The sites and the stretches of a log. Give `take` each line in turn."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.stretches: list[Stretch] = []
        self.surroundings: dict[str, str] = {}
        self.steps = 0

    def take(self, text: bytes, offset: int) -> None:
        if text.startswith(b"[") and text.endswith(b"]\n"):
            return
        if text.startswith(b'{"site"'):
            self.sites.append(_site(text))
        elif "surroundings" in (record := decoding.parse(text)):
            self.surroundings = decoding.decode(dict[str, str], record["surroundings"])
        else:
            has_step = decoding.decode(bool, record.get("end"))
            start = self.stretches[-1].end if self.stretches else 0
            self.stretches.append(Stretch(start, offset + len(text), self.steps, has_step))
            self.steps += has_step

    def read(self, file: BinaryIO, stretch: Stretch) -> Iterator[Logged]:
        file.seek(stretch.start)
        sketches: list[Sketch] = []
        for text in file.read(stretch.end - stretch.start).splitlines():
            if text.startswith(b"["):
                try:
                    found = self._decoded(text, sketches)
                except (ValueError, TypeError, LookupError, AttributeError, struct.error) as error:
                    raise Malformed(f"iteration {stretch.iteration} cannot be read") from error
                sketches += found.outputs
                yield found

    def digest_of(self, file: BinaryIO, stretch: Stretch) -> tuple[int, int]:
        """A hash of the operations of a stretch, and how many of them ran an operator."""
        file.seek(stretch.start)
        records = [x for x in file.read(stretch.end - stretch.start).splitlines() if x[:1] == b"["]
        count = sum(not self._is_ours(x[1 : x.find(b",")]) for x in records)
        return xxhash.xxh3_64_intdigest(b"".join(records)), count

    def _is_ours(self, site: bytes) -> bool:
        is_known = site.isdigit() and int(site) < len(self.sites)
        return not is_known or self.sites[int(site)].kind.startswith("<")

    def _decoded(self, text: bytes, sketches: Sequence[Sketch]) -> Logged:
        site, inputs, outputs, more = json.loads(text)
        read = [sketches[at] for at in inputs]
        name, field, draw, shard, collective = map(more.get, Logged._fields[4:])
        return Logged(
            self.sites[site],
            inputs,
            [read[0]] if outputs is None else [_unpacked(*x) for x in outputs],
            dict(more.get("numbers", ())),
            name and str(name),
            field and str(field),
            draw and int(draw),
            shard and Shard(*(decoding.decode(tuple[int, ...], x) for x in shard)),
            collective and decoding.decode(Collective, collective),
        )


@functools.cache
def _site(text: bytes) -> Site:
    """All ranks get the same object for the same site."""
    site: Site = decoding.decode(Site, decoding.parse(text).get("site"))
    return site


def _unpacked(
    dtype: str, shape: list[int], text: str, nans: int = 0, infinities: int = 0
) -> Sketch:
    digest, norm, *parts = _PACKED.unpack(base64.b64decode(text))
    a, b, c, d = map(complex, parts[::2], parts[1::2])
    counts = int(nans), int(infinities)
    return Sketch(digest, str(dtype), tuple(map(int, shape)), norm, (a, b), (c, d), *counts)
