"""An exported program as a source model."""

import numpy as np
import pytest
import torch
from torch import nn

from tensortap._convert.export_stages import audit_export
from tensortap._core import lines
from tensortap._core.subject import Call
from tensortap._models.exported.export import decomposed, export
from tensortap._models.exported.fragment import cutter
from tensortap._models.exported.program import Exported
from tensortap._models.pytorch.model import TorchModel
from tensortap._numerics import results


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.calls = 0

    def forward(self, x, extra, *, scale):
        self.calls += 1
        extra["total"].add_(x)
        top, _ = self.norm(self.linear(x)).max(dim=1)
        return {"top": top * scale, "count": 3, "nothing": None}


def stateful_call(rows=3, scale=2):
    return Call((torch.randn(rows, 4), {"total": torch.ones(rows, 4)}), {"scale": scale})


@pytest.fixture(scope="module")
def exported():
    model = TorchModel(Stateful(), stateful_call())
    return Exported(model, decomposed(export(model)))


def test_results_are_named_as_eager_names_them(exported):
    actual, expected = exported.results(exported.replayed.values), exported.model.reference()
    assert {"output['top']", "extra['total']", "norm.running_mean"} <= actual.keys()
    assert results.differing(actual, expected) == []
    assert not audit_export(exported).findings
    assert exported.model.function.calls == 0


def test_it_accepts_only_calls_that_it_was_exported_for(exported):
    assert exported.accepts(stateful_call())
    assert not exported.accepts(stateful_call(rows=5))
    assert not exported.accepts(stateful_call(scale=3))


def test_any_operation_can_be_cut_out(exported):
    operations = exported.source.operations
    for subset in [operations, *([op] for op in operations)]:
        fragment = cutter(exported, ()).cut(subset)
        outputs = fragment.model(*fragment.call.args)
        made = [exported.replayed.values[name] for name in subset[-1].outputs]
        pairs = [(x.numpy(), value) for x in outputs for value in made if x.shape == value.shape]
        assert any(np.allclose(*pair, atol=1e-5) for pair in pairs)


def test_a_wrong_decomposition_is_located():
    def function(x):
        y = torch.tanh(x)
        z = nn.functional.silu(y)
        return z + 1

    model = TorchModel(function, Call((torch.randn(8),)))
    program = export(model).run_decompositions({torch.ops.aten.silu.default: torch.sigmoid})
    (finding,) = audit_export(Exported(model, program)).findings
    assert "silu" in lines.source_text(finding.suspects[0].lines[0])


def test_a_wrong_capture_is_found():
    def function(x):
        return x * (3 if torch.compiler.is_exporting() else 2)

    model = TorchModel(function, Call((torch.randn(8),)))
    (finding,) = audit_export(Exported(model, decomposed(export(model)))).findings
    assert (finding.stage, finding.suspects[0].kind) == ("conversion", "mul")
