"""Eager PyTorch as the reference for an export, which gives only some of its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from tensortap._backends.pytorch.draws import Draw, Draws, GraphDraws
from tensortap._backends.pytorch.model import TorchModel
from tensortap._core.results import Drawn, Reference, Results


def kept(results: Results, is_kept: Callable[[str], bool]) -> Results:
    assert isinstance(results, Drawn)
    return Drawn({name: x for name, x in results.items() if is_kept(name)}, results.draws)


def reference_for(
    model: TorchModel, own: Results, is_kept: Callable[[str], bool], draws: Sequence[Draw] = ()
) -> Reference:
    """`own` are the `kept` results of the model, and `draws` what the export's runtime drew."""
    assert isinstance(own, Drawn)
    # The runtime has a generator of its own, and leaves PyTorch's where it was.
    record = Draws([GraphDraws(list(draws))]) if draws else Draws(end=own.draws.start)
    whole = model.reference_for(record, own)
    return dataclasses.replace(
        whole,
        results=kept(whole.results, is_kept),
        run=lambda precise: kept(whole.run(precise), is_kept),
        unwritten={name: x for name, x in whole.unwritten.items() if is_kept(name)},
    )
