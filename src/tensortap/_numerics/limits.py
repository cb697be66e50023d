"""How far the elements of one band are from their reference, and how far they may be."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.findings import Severity
from tensortap._numerics import measure
from tensortap._numerics.measure import Norms
from tensortap._numerics.thresholds import NOISE_MARGIN


@dataclass
class Limits:
    """The judgement of one band, whose elements arrive in pieces.

    A piece is the magnitudes of the reference and of the errors. Where they are known, those of
    the reference's own errors follow, and then those of its movements under noise.
    """

    dtype: np.dtype[Any]
    roundoff: float
    margin: float
    size: Norms = field(default_factory=Norms)
    error: Norms = field(default_factory=Norms)
    overshoot: Any = 0.0  # the most by which an element errs beyond its own share
    own: Norms = field(default_factory=Norms)
    moved: Norms = field(default_factory=Norms)
    # These tell of the wrong elements, once they have been sought.
    severity: Severity = Severity.FAINT
    worst: float = 0.0
    allowed: float = 0.0  # at the worst

    def add(self, count: int, size: Array, error: Array, *leeway: Array) -> None:
        norms = self.size, self.error, self.own, self.moved
        for norm, magnitudes in zip(norms, (size, error, *leeway), strict=False):
            norm.add(magnitudes, count)
        if self.error.largest > self.overshoot:
            self.overshoot = max(self.overshoot, (error - self.share(size, *leeway)).max())

    def share(self, size: Array, *leeway: Array) -> Array:
        """What each element may err by, on top of the `floor`."""
        share = (self.margin * self.roundoff) * size
        for factor, magnitudes in zip((self.margin, NOISE_MARGIN), leeway, strict=False):
            share = share + factor * magnitudes
        return share

    @property
    def floor(self) -> float:
        step = float(arrays.float_info(self.dtype).smallest_subnormal)
        return self.margin * (self.own.rms + self.roundoff * self.size.rms + step)

    @property
    def mean_allowed(self) -> float:
        return self.floor + NOISE_MARGIN * self.moved.rms

    @property
    def has_outliers(self) -> bool:
        return bool(self.overshoot > self.floor)

    @property
    def is_biased(self) -> bool:
        """A small bias in every element shows only in the mean."""
        return self.error.rms > self.mean_allowed

    def relative(self, more: float = 0.0) -> tuple[float, float]:
        """The mean error, and what is allowed with `more` added, as in `Deviation`."""
        error, allowed = self.error.rms, self.mean_allowed + more
        scale = self.size.rms or max(error, allowed)
        return error / scale, allowed / scale

    def seek(self, inside: Array, size: Array, error: Array, *leeway: Array) -> Array:
        """Note the wrong ones among the elements of a piece that are `inside`, and say which."""
        share = self.share(size, *leeway)
        is_over = error - share > self.floor if self.has_outliers else error > self.mean_allowed
        wrong: Array = inside & is_over
        if wrong.any():
            size, error, share = size[wrong], error[wrong], share[wrong]
            rtol, atol = measure.usual_tolerance(self.dtype, self.size.rms)
            severity = Severity.MAJOR if (error > atol + rtol * size).any() else Severity.MINOR
            self.severity, at = max(self.severity, severity), int(error.argmax())
            if error[at] > self.worst:
                self.worst, self.allowed = float(error[at]), float(share[at]) + self.floor
        return wrong

    def excuse(self, size: Array, error: Array, own: Array, moved: Array) -> tuple[Array, float]:
        """Judge a few elements against float64, in a band that was measured without it.

        Returns which stay in doubt, and what they add to the allowed mean error. The others count
        as if the reference had no error there, which is stricter than float64 everywhere.
        """
        weight = math.sqrt(size.size / max(self.size.count, 1))
        own_mean, moved_mean = weight * measure.rms(own), weight * measure.rms(moved)
        is_near = error - self.share(size, own, moved) <= self.floor + self.margin * own_mean
        # The mean error was taken from the reference, which is itself `own_mean` from float64.
        more = (self.margin - 1) * own_mean + NOISE_MARGIN * moved_mean
        return ~(is_near & (self.error.rms <= self.floor + more)), more
