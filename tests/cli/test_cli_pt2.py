"""A .pt2 file runs no code. Each of these would make a folder if it did."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from cli.command import tensortap

import tensortap as tt

CODE = "__import__('os').mkdir('it-ran')"


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


class Model(torch.nn.Linear):
    def forward(self, x, named, *, mode):
        with torch.no_grad():
            y = torch.einsum("ab,ab->ab", x, named["a key"]) * torch.tensor([1.0, 2.0])
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))[: x.shape[0] // 2]
        return {"y": super().forward(y), "found": y.nonzero()}


ARGS, KWARGS = (torch.ones(6, 2), {"a key": torch.ones(6, 2)}), {"mode": "fast"}


@pytest.fixture(scope="module")
def members():
    rows = {0: torch.export.Dim.AUTO}
    shapes = {"x": rows, "named": {"a key": rows}, "mode": None}
    program = torch.export.export(Model(2, 2), ARGS, KWARGS, dynamic_shapes=shapes)
    torch.export.save(program, content := io.BytesIO())
    with zipfile.ZipFile(content) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def archive_of(members):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(f"m/{name}", content)
    return "m.pt2"


def saved(value):
    torch.save(value, content := io.BytesIO())
    return content.getvalue()


def payload(kind, name, content):
    entry = {"path_name": name, "is_param": False, "use_pickle": True, "tensor_meta": None}
    config = json.dumps({"config": {"theirs": entry}})
    return lambda _: {
        f"data/{kind}/model_{kind}_config.json": config,
        f"data/{kind}/{name}": content,
    }


def edited(key, value):
    def edit(members):
        def hook(part):
            return part | {key: value} if part.get(key) is not None else part

        program = json.loads(members["models/model.json"], object_hook=hook)
        return {"models/model.json": json.dumps(program)}

    return edit


def tree(context):
    return json.dumps([1, {"type": "builtins.dict", "context": context, "children_spec": []}])


EDITS = {
    "sample inputs": lambda _: {"data/sample_inputs/model.pt": saved(((MakesAFolder(),), {}))},
    "old weights": lambda _: {"data/weights/model.pt": saved({"weight": MakesAFolder()})},
    "weight": payload("weights", "weight_0", saved(MakesAFolder())),
    "constant": payload("constants", "tensor_0", saved(MakesAFolder())),
    "object": payload("constants", "opaque_obj_0", pickle.dumps(MakesAFolder())),
    "guard": edited("guards_code", [CODE]),
    "guard through torch": edited("guards_code", ["torch.os.mkdir('it-ran')"]),
    "guard through a key": edited("guards_code", ["max(('1',), key=exec)"]),
    "size": edited("expr_str", CODE),
    "size in a string": edited("expr_str", f"Max({CODE!r}, 1)"),
    "parameter": edited("forward_arg_names", [f"x={CODE}"]),
    "weight's name": edited("parameter_name", f'a", {CODE}) #'),
    "import": edited("out_spec", tree('[{"__enum__": true, "fqn": "theirs:A", "name": "a"}]')),
    "operand": edited("arg", {"as_operator": "torch.os.mkdir"}),
}


@pytest.mark.parametrize("where", EDITS)
def test_one_that_needs_code_is_refused(where, members):
    path = archive_of(members | EDITS[where](members))
    tensortap("trace", path, "--backend", "fx").refused("could run code", "def build():")
    for run in (lambda: tt.load(path, ARGS, backend="fx"), lambda: tt.compare(path, path, ARGS)):
        with pytest.raises(tt.Error, match="could run code"):
            run()
    assert not Path("it-ran").exists()


def test_an_ordinary_one_loads_without_the_package_beside_it(members):
    path = archive_of(members | {"data/aotinductor/model/model.so": b"not a library"})
    assert json.loads(members["models/model.json"])["guards_code"]
    assert tt.check(path, ARGS, kwargs=KWARGS, backend="fx").verdict == "match"
