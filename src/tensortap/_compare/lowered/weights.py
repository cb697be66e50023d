"""The mix for a model that stores quantized copies of the reference's weights."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensortap._compare import inputs, padding
from tensortap._compare.back_end import BackEnd
from tensortap._compare.lowered.compared import Compared
from tensortap._compare.lowered.flows import FlowMix, Switchable
from tensortap._compare.lowered.ranking import Mix, Place, Repair
from tensortap._compare.originals import restored
from tensortap._core.dataflow import Dataflow
from tensortap._core.graph import Operation
from tensortap._core.observer import LazyValues
from tensortap._core.temporary import Folder
from tensortap._numerics.matching import Matched
from tensortap._pipeline import choice


def mix_of(compared: Compared) -> contextlib.AbstractContextManager[Mix | None]:
    parts = compared.parts
    is_right = parts.walk and not (parts.walk.failures or parts.audit.divergence)
    if parts.originals and compared.is_quantized and is_right:
        return QuantizedWeights(compared)
    return contextlib.nullcontext()


class QuantizedWeights(FlowMix):
    """The other model on the reference's weights. A lowered place runs as it really does.

    It ranks on the worst call, and verifies on all.
    """

    noun = "weight"

    def __init__(self, compared: Compared) -> None:
        self._compared, matched = compared, compared.matched
        self._originals = originals = compared.parts.originals
        compared.turn_to(compared.worst)
        flow = restored(compared.other.dataflow(), originals)
        assert flow.as_run is not None
        self._rounded, self._names = flow.rounded, defaultdict[Place, list[str]](list)
        lowered = defaultdict[Place, dict[Operation, Operation]](dict)
        places: dict[str, Place] = {}
        for name in (x for x in originals if flow.rounded[x].block > 1):
            op = _applying(originals[name].flow, originals[name].name)
            key = op.module or originals[name].name
            place = places.setdefault(key, Place(key, op.module, op))
            self._names[place].append(name)
            for own in (x for x in flow.source.operations if name in (*x.inputs, *x.outputs)):
                lowered[place][own] = flow.as_run.producers[own.outputs[0]]
        results = {name: flow.results[other] for name, other in matched.names.items()}
        super().__init__(
            [Switchable(Dataflow(flow.source, flow.inputs, results), lowered, matched)]
        )

    def repairs(self, kept: Sequence[Place]) -> Iterator[Repair]:
        if not kept:
            yield Repair(kept, self.errors[0])
            return
        reference, other = self._compared.reference, self._compared.other
        names = [name for place in kept for name in self._names[place]]
        weights = LazyValues(names, lambda x: self._originals[x].in_place_of(self._rounded[x]))
        with Folder() as folder:
            path, text = other.save_with(weights, folder)
            copy, errors = choice.open_side(path, other.options), []
            with contextlib.closing(BackEnd(path, None, other.options)) as back_end:
                for call in self._compared.calls:
                    inputs.give(call, reference, copy)
                    matched = Matched.of(reference.results(), back_end.results(copy))
                    errors.append(padding.left_out(matched, reference).error)
        yield Repair(kept, max(errors), text)


def _applying(flow: Dataflow, weight: str) -> Operation:
    """The last, so that a tied matrix belongs to the product and not to the look-up."""
    return next(op for op in reversed(flow.source.operations) if weight in op.inputs)
