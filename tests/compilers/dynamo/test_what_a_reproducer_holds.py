"""A reproducer is passed on, so it holds what its fragment reads and nothing else."""

import argparse
import collections
import dataclasses
import sys

import numpy as np
import pytest
import torch

from tensortap._compilers.dynamo.fragments import data
from tensortap._compilers.dynamo.fragments.runner import FragmentRunner, PythonFragment

OTHERS = 7777.0
SLICES = {
    "head": lambda x: [x[:64]],
    "middle": lambda x: [x[1001:1065]],
    "columns": lambda x: [x[100:200, 3:9:2]],
    "overlapping": lambda x: [x[501:565], x[502:566].T],
    "far apart": lambda x: [x[:64], x[-64:]],
    "expanded": lambda x: [x[700, :3].expand(400, 3), x[900:900]],
    "windows": lambda x: [x.flatten()[35:99].unfold(0, 8, 2)],
    "parameter": lambda x: [torch.nn.Parameter(x[300:364]), x[300:364]],
}


@pytest.mark.parametrize("how", SLICES)
def test_a_batch_comes_without_its_data_set(how):
    views = SLICES[how](torch.arange(24_000.0).reshape(2000, 12))
    (loaded,) = data.as_loaded([[{"batch": views}]], sys)
    storages = [x.untyped_storage() for x in loaded[0]["batch"]]
    assert len({x.data_ptr() for x in storages}) == 1 and storages[0].nbytes() < 7000
    held = torch.empty(0).set_(storages[0]).tolist()
    assert set(held) <= {0, *(x for view in views for x in view.flatten().tolist())}
    for got, want in zip(loaded[0]["batch"], views, strict=True):
        assert torch.equal(got, want) and (type(got), got.stride()) == (type(want), want.stride())
        assert (got.storage_offset() - want.storage_offset()) * got.element_size() % 64 == 0
        assert bool(got.storage_offset()) == bool(want.storage_offset())


API_KEY = "secret-global"


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    mode: str = "floor"
    token: str = "secret-default"


class Head(torch.nn.Linear):
    host = "secret-class"

    def __init__(self):
        super().__init__(2, 2)
        self.config, self.password, self.table = Config(), "secret-init", torch.full([9], OTHERS)

    def log_in(self):
        return self.password, API_KEY

    def forward(self, x):
        return torch.div(super().forward(x), 0.1, rounding_mode=self.config.mode)


def test_settings_that_are_not_read_are_left_out(tmp_path):
    owner, x = torch.nn.Module(), torch.ones(2)
    owner.head, x.origin = Head(), "secret-tag"
    options = collections.OrderedDict(key="secret-entry", shift=1.0)
    owner.arguments = argparse.Namespace(scale=2.0, token="secret-argument", options=options)
    definitions = [
        "SETTINGS = {'url': 'secret-url', 'name': 'shift'}",
        "def model(self, x):\n    shift = self.arguments.options[SETTINGS['name']]\n"
        "    return (self.head(x) * self.arguments.scale + shift,)",
    ]
    fragment = PythonFragment(["import torch"], definitions, {"self": owner, "x": x})
    with torch._inductor.config.patch({"aot_inductor.output_path": "/home/secret"}):
        code = FragmentRunner(None, "eager", {}, True)._code(fragment, "output[0]", False)
    text, (content,) = "\n".join([*code.imports, *code.lines]), code.data.values()
    assert "secret" not in text and b"secret" not in content
    assert np.float32(OTHERS).tobytes() not in content
    assert owner.head.password and owner.arguments.token and options["key"] and x.origin

    (tmp_path / "bug.data.pt").write_bytes(content)
    main = vars(sys.modules["__main__"])
    with pytest.MonkeyPatch.context() as patch:
        for name in ("Head", "Config"):
            patch.setitem(main, name, globals()[name])
        exec(text, script := {"__file__": str(tmp_path / "bug.py"), "__name__": __name__})
    assert torch.equal(script["actual"], owner.head(x) * 2 + 1)
