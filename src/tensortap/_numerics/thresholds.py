"""The numbers that decide between rounding and a difference, each with its reason.

A *roundoff* is the largest relative error of one rounding. Errors are relative.
"""

from __future__ import annotations

# One step, in roundoffs. A kernel computes a half type in float32 and rounds once, but its float32
# library functions and orders of summation are good only to a dozen or so roundings.
HALF_MARGIN, FULL_MARGIN = 2.0, 32.0
# Between the roundoffs of float32 and of TF32, which is the finest of the half types.
HALF_ROUNDOFF = 1e-5
# Times the most that a few trials with noise have moved an element. So few may all fall short.
NOISE_MARGIN = 2.0
# A part in a half type, in margins: either model rounds its inputs, its weights and its result.
HALF_PART_ROUNDINGS = 4.0
# A quantized node, as a share of how far it moves when each weight moves by one level. Rounding
# moves a weight by half a level at most.
LEVEL_SHARE = 0.5
# A quantized node has a wrong scale if a factor makes up this share of its error, and is this far
# from 1. Equal numbers all round alike, which in four bits can make a smaller one.
GAIN_SHARE, LEAST_GAIN = 0.7, 0.1
# Times the most that a few trials with other levels have changed that factor.
GAIN_MARGIN = 2.0

# A whole model, in margins. Independent errors add up as the root of their number, so this allows
# for 64 steps that each use up their margin.
MODEL_MARGINS = 8.0
# Times the reference's own distance from float64. Another order of the same sums errs as much,
# and may err the other way.
AS_GOOD_AS_REFERENCE = 2.0
# Of a result's difference: what the steps must be seen to build up, or what mending a part must
# move it by. It is small, since the steps are followed in a second run, in which ties fall
# otherwise, and since one of several wrong parts may make little of the whole.
EXPLAINED_SHARE = 0.02
# Times that a difference grows at a slightly wrong step, from which that step is its source. An
# honest step of float32 may add as many roundings to an error of one.
SPRINGING_GROWTH = 32.0
# Times the reference's distance from float64 that a workaround may leave under a reduced precision,
# if it has cut the error tenfold. That is the margin of float32, so the result is no longer far.
MOST_AFTER_CURE = 32.0
# A result is zero but for cancellation if the reference's error is this many times its size in
# float64. Two ways to round the same terms leave up to the margin times as much of them.
CANCELLED, CANCELLED_MARGIN = 8.0, 4.0

# A live run, in margins of what jitter has moved a result by. Two runs that round differently are
# further apart than either is from float64.
JITTER_SHARE = 0.5
# The most that jitter vouches for, on inputs that magnify rounding. The gradients of a pretrained
# language model reach 4e-4, and real faults are rarely as small.
ILL_CONDITIONED = 1e-2
# Times a difference that float64 has cleared, in a later call. Batches differ in conditioning.
GROWTH_BETWEEN_CALLS = 8.0

# Times the error of an observed run, up to which its steps account for that of the real one. Two
# programs that round in other places err alike only in size.
LIKE_ERROR = 3.0
# Of a result's difference, what a stand-in need not show element by element. Its own rounding
# differs, and a second fault of that size would show once the first is gone.
UNSHOWN_SHARE = 0.1

# Times that a difference grows in one recorded step. A layer that normalizes or cancels may do the
# larger. The smaller is all that an edited line is granted, and the most that is known to be
# rounding once the difference is beyond that of a whole model.
USUAL_GROWTH, MOST_GROWTH = 4.0, 16.0
# The same for one operation that both runs have, but on parts of a batch or with other kernels.
# Only its conditioning can make that, as for a softmax of large scores.
SAME_OPERATION_GROWTH = 256.0
# The most that a long way without a counterpart may add, as when the batches are padded otherwise.
# The gradients of a pretrained language model in float32 come to half of that.
DEEP_ROUNDING = 1e-3
# What the sketches of equal numbers may differ by, where they were added up in other parts.
SKETCH_ERROR = 2e-6
# The error beyond which two recorded runs have too little in common to show a jump.
UNRECOGNIZABLE = 0.3
# The error from which a harmless difference changes what a model predicts, and is a headline.
LARGE_ERROR = 0.05

# Libraries mask scores with -1e4, -1e9, the least number of the dtype or -inf, and a softmax
# gives 0 for all of them as long as the other scores are far smaller.
MASK_BELOW, UNMASKED_WITHIN = -9e3, 450.0


def margin_for(roundoff: float) -> float:
    """How many roundoffs one step may err by."""
    return HALF_MARGIN if roundoff > HALF_ROUNDOFF else FULL_MARGIN


def part_rounding(roundoff: float) -> float:
    """The largest relative error of a few steps that have no run in float64 to vouch for them."""
    is_half = roundoff > HALF_ROUNDOFF
    return HALF_PART_ROUNDINGS * HALF_MARGIN * roundoff if is_half else most_rounding(roundoff)


def most_rounding(roundoff: float) -> float:
    """The largest relative error that a well-conditioned model builds up."""
    return MODEL_MARGINS * margin_for(roundoff) * roundoff
