"""A value that is spread over micro-batches or ranks, and how far it is from another."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple, TypeAlias

from tensortap._numerics.sketch import ZEROS, Coefficients, Sketch, length, moved, plus
from tensortap._numerics.thresholds import LARGE_ERROR, SKETCH_ERROR

# How the parts of a value make the whole. "same": as those of the other run do.
Layout: TypeAlias = Literal["same", "copied", "split", "shuffled", "sum", "mean"]
WHOLE: tuple[Layout, ...] = ("same", "copied", "split", "shuffled")
ANY: tuple[Layout, ...] = (*WHOLE, "sum", "mean")


class Shard(NamedTuple):
    """Where a framework says that a part lies in the whole."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]


class Gap(NamedTuple):
    """How far a value is from its counterpart, once it is divided by `factor`."""

    error: float  # relative; infinite where the sizes or the NaNs disagree
    layout: Layout = "same"
    factor: float = 1.0
    is_identical: bool = False


class _Whole(NamedTuple):
    """What is known of parts that are put together. It is None where that cannot be."""

    size: int
    width: int
    norm: float | None
    flat: Coefficients | None
    columns: Coefficients
    specials: tuple[int, int] | None

    @staticmethod
    def of(x: Sketch) -> _Whole:
        return _Whole(x.size, x.width, x.norm, x.flat, x.columns, (x.nans, x.infinities))

    def joined(self, part: _Whole, start: int | None, column: int, width: int) -> _Whole:
        """With a part that begins at that element and column. Without a `start` it is scattered."""
        assert self.specials and part.specials and part.flat
        is_ordered = self.flat is not None and start is not None
        return _Whole(
            self.size + part.size,
            width,
            math.hypot(self.norm or 0.0, part.norm or 0.0),
            plus(self.flat or ZEROS, moved(part.flat, start or 0)) if is_ordered else None,
            plus(self.columns, moved(part.columns, column)),
            (self.specials[0] + part.specials[0], self.specials[1] + part.specials[1]),
        )

    def plus(self, part: _Whole) -> _Whole:
        flat = plus(self.flat or ZEROS, part.flat or ZEROS)
        return _Whole(self.size, self.width, None, flat, plus(self.columns, part.columns), None)


_NOTHING = _Whole(0, 0, 0.0, ZEROS, ZEROS, (0, 0))


class _Joins:
    """Parts one below the other, side by side, and added up."""

    def __init__(self) -> None:
        self.count = 0
        self.rows = self.columns = _NOTHING
        self.total: _Whole | None = None

    def add(self, part: _Whole) -> None:
        rows, columns = self.rows, self.columns
        self.rows = rows.joined(part, rows.size, 0, rows.width or part.width)
        self.columns = columns.joined(part, None, columns.width, columns.width + part.width)
        if not self.count:
            self.total = part
        elif self.total:
            self.total = self.total.plus(part) if part.size == self.total.size else None
        self.count += 1


class Parts:
    """The sketches of one value in each micro-batch and on each rank, in constant memory."""

    def __init__(self, first: Sketch, shard: Shard | None = None) -> None:
        self.first, self.digest, self.norm = first, first.digest, first.norm
        self.count, self.size = 1, first.size
        self.spread = 0.0  # the largest error of a part, taken as a copy of the first
        self.are_copies = True
        self._shard = shard
        self._joins: tuple[_Joins, _Joins] | None = None  # of all, and of those that differ
        self._digests = bytearray()
        self._declared: _Whole | None = None
        self._shards: dict[Shard, int] = {}
        self._replicas_differ = False

    def add(self, part: Sketch, shard: Shard | None = None) -> None:
        if self._joins is None:
            self._joins = _Joins(), _Joins()
            self._join(self.first, self._shard)
        self._join(part, shard)
        self.count, self.size = self.count + 1, self.size + part.size
        self.digest, self.norm = hash((self.digest, part.digest)), math.hypot(self.norm, part.norm)
        if part.digest != self.first.digest:
            self.are_copies = False
            self.spread = max(self.spread, _error(_Whole.of(part), _Whole.of(self.first)))

    def _join(self, part: Sketch, shard: Shard | None) -> None:
        assert self._joins
        whole, digest = _Whole.of(part), part.digest.to_bytes(8)
        self._joins[0].add(whole)
        if digest not in self._digests:
            self._digests += digest
            self._joins[1].add(whole)
        if shard and part.size and shard in self._shards:
            self._replicas_differ |= self._shards[shard] != part.digest
        elif shard and part.size:
            self._shards[shard] = part.digest
            is_rows = part.shape[1:] == shard.shape[1:]
            start = shard.offsets[0] * math.prod(shard.shape[1:]) if is_rows else None
            column, width = (shard.offsets[-1], shard.shape[-1]) if shard.shape[1:] else (0, 1)
            self._declared = (self._declared or _NOTHING).joined(whole, start, column, width)

    @property
    def is_declared_split(self) -> bool:
        return len(self._shards) > 1

    def wholes(self) -> Iterator[tuple[Layout, _Whole, float]]:
        """What it may stand for, each with the error that it has in any case."""
        if self._declared and self.is_declared_split:
            yield "split", self._declared, math.inf if self._replicas_differ else 0.0
            return
        yield "copied", _Whole.of(self.first), self.spread
        every, distinct = self._joins or (None, None)
        for joins in filter(
            None, [every, distinct if distinct and distinct.count < self.count else None]
        ):
            if joins.count > 1:
                yield "split", joins.rows, 0.0
                yield "split", joins.columns, 0.0
                yield "shuffled", joins.rows._replace(flat=None), 0.0
            if (total := joins.total) and joins.count > 1:
                yield "sum", total, 0.0
                yield "mean", _times(total, 1 / joins.count), 0.0

    def gap(
        self,
        other: Parts,
        layouts: Collection[Layout] = ANY,
        is_scaled: bool = False,
        is_regrouped: bool = False,
    ) -> Gap:
        """From `other`, in the layout that fits best. If it `is_scaled`, any factor may help.

        Unless the runs are regrouped, as on other numbers of ranks, like parts pair in order.
        """
        is_copy = self.are_copies and other.are_copies and self.first.digest == other.first.digest
        if is_copy or (self.digest, self.count) == (other.digest, other.count):
            return Gap(0.0, "same" if self.count == other.count else "copied", is_identical=True)
        gaps = [Gap(math.inf)]
        for layout, own, theirs, least in self._beside(other, layouts, is_regrouped):
            gaps.append(Gap(max(_error(own, theirs), least), layout))
            if is_scaled and 0 < (factor := _factor(own, theirs)) < math.inf:
                error = max(_error(_times(own, 1 / factor), theirs), least)
                # A factor takes up a part of any error, and counts only if that is nearly all.
                gaps += [Gap(error, layout, factor)] * (abs(factor - 1) > max(8 * error, 0.01))
        # A later layout sees less, and counts only where it fits far better.
        best = min(gap.error for gap in gaps)
        enough = max(4 * best, min(64 * best, LARGE_ERROR), SKETCH_ERROR)
        return next(x for x in sorted(gaps, key=lambda x: x.factor != 1) if x.error <= enough)

    def _beside(
        self, other: Parts, layouts: Collection[Layout], is_regrouped: bool
    ) -> Iterator[tuple[Layout, _Whole, _Whole, float]]:
        if (self.count, self.size) == (other.count, other.size):
            yield "same", self._in_order(), other._in_order(), 0.0
            if not is_regrouped:
                return
        for (ours, own, least), (theirs, whole, other_least) in (
            (x, y) for x in self.wholes() for y in other.wholes() if x[1].size == y[1].size
        ):
            if ours in layouts and theirs in layouts:
                yield max(ours, theirs, key=ANY.index), own, whole, max(least, other_least)

    def error_as(self, layout: Layout, other: Parts, other_layout: Layout) -> float:
        """The error of these parts in one layout, from the other's in another."""
        own = [x for x in self.wholes() if x[0] == layout]
        theirs = [x[1] for x in other.wholes() if x[0] == other_layout]
        return min((max(_error(x, y), z) for _, x, z in own for y in theirs), default=math.inf)

    def _in_order(self) -> _Whole:
        return self._joins[0].rows if self._joins else _Whole.of(self.first)

    def norms(self) -> set[tuple[int, float]]:
        """The size of each whole, and a number that its counterpart has nearly the same of."""
        found = [self._in_order(), *(whole for _, whole, _ in self.wholes())]
        return {(x.size, length(x.flat) if x.flat else x.norm or 0.0) for x in found}


def _times(x: _Whole, factor: float) -> _Whole:
    return x._replace(
        norm=x.norm and x.norm * factor,
        flat=x.flat and plus(ZEROS, x.flat, factor),
        columns=plus(ZEROS, x.columns, factor),
    )


def _factor(a: _Whole, b: _Whole) -> float:
    if a.norm is not None and b.norm is not None:
        # Beside a fitted norm, it takes other numbers to show that two values are alike.
        is_telling = (a.flat and b.flat) or length(b.columns) > b.norm / 100
        return a.norm / b.norm if b.norm and is_telling else math.inf
    below = length(b.flat or ZEROS)
    return length(a.flat or ZEROS) / below if below else math.inf


def _error(a: _Whole, b: _Whole) -> float:
    if a.size != b.size or (a.specials and b.specials and a.specials != b.specials):
        return math.inf
    norm = max(a.norm or 0.0, b.norm or 0.0)
    found = [abs(a.norm - b.norm) / norm] if norm and None not in (a.norm, b.norm) else []  # type: ignore[operator]

    def apart(x: Coefficients, y: Coefficients, share: float = 1.0) -> float:
        scale = max(norm, length(x), length(y))
        return share * length(plus(x, y, -1.0)) / scale if scale else 0.0

    if a.flat and b.flat:
        found.append(apart(a.flat, b.flat))
        # An error that all rows share, like that of a bias, adds up in these and cancels in those.
        if a.width == b.width and a.size:
            found.append(apart(a.columns, b.columns, math.sqrt(a.width / a.size)))
    else:
        found.append(apart(a.columns, b.columns) if a.width == b.width else math.inf)
    return max(found)
