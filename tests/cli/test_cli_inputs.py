"""Inputs as people really save them, and generated ones."""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from cli.command import save_onnx, tensortap

from tensortap._cli.inputs.folders import Samples

X = np.float32([[0.5, -1.25, 2], [3, 0.125, -4]])
COUNTS = np.int32([[1, 2, 3], [-4, 5, 6]])
NAMED = {"x": X, "counts": COUNTS}
LISTS = {name: array.tolist() for name, array in NAMED.items()}


def npz(*unnamed, name="in.npz", **named):
    with open(name, "wb") as file:
        np.savez(file, *unnamed, **named)
    return [name]


def npy(**by_stem):
    for stem, array in by_stem.items():
        np.save(stem, array)
    return [f"{stem}.npy" for stem in by_stem]


def written(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [name]


def pt(content):
    torch.save(content, "in.pt")
    return ["in.pt"]


def pb(file, array, name=""):
    return written(file, onnx.numpy_helper.from_array(array, name).SerializeToString())


def product(*words):
    outcome = tensortap("get", "scaled.onnx", "product", "-o", "product.npy", *words)
    assert outcome.status == 0, outcome
    return np.load("product.npy"), outcome.out


def flags(files):
    return [word for file in files for word in ("--inputs", file)]


SAME = {
    "npz": lambda: npz(**NAMED),
    "npz unnamed": lambda: npz(X, COUNTS),
    "npz half named": lambda: npz(COUNTS, x=X),
    "npy in order": lambda: npy(a=X, b=COUNTS),
    "npy by file name": lambda: npy(counts=COUNTS, x=X),
    "npy by flag": lambda: [f"counts={npy(b=COUNTS)[0]}", f"x={npy(a=X)[0]}"],
    "fortran order": lambda: npz(np.asfortranarray(X), np.asfortranarray(COUNTS)),
    "big-endian": lambda: npz(X.astype(">f4"), COUNTS.astype(">i4")),
    "odd path": lambda: npz(name="mes données=1.NPZ", **NAMED),
    "safetensors": lambda: written("in.safetensors", safetensors.numpy.save(NAMED)),
    "pt dict": lambda: pt({name: torch.from_numpy(x) for name, x in NAMED.items()}),
    "pt tuple": lambda: pt((torch.tensor(X, requires_grad=True), torch.from_numpy(COUNTS))),
    "pb named": lambda: pb("0.pb", COUNTS, "counts") + pb("1.pb", X, "x"),
    "pb unnamed": lambda: pb("0.pb", X) + pb("1.pb", COUNTS),
    "json": lambda: written("in.json", json.dumps(LISTS)),
    "json list": lambda: written("in.json", json.dumps(list(LISTS.values()))),
    "json each": lambda: [written(f"{x}1.json", json.dumps(LISTS[x]))[0] for x in LISTS],
    "json from windows": lambda: written(
        "IN.JSON", json.dumps(LISTS, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "json utf-16": lambda: written("in.json", json.dumps(LISTS).encode("utf-16")),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_clean_result(form):
    value, out = product(*flags(SAME[form]()))
    assert np.array_equal(value, X * COUNTS)
    assert "Note" not in out


def test_one_flag_takes_several_files_before_or_after_the_model():
    files = npy(a=X, b=COUNTS)
    assert np.array_equal(product("--inputs", *files)[0], X * COUNTS)
    assert tensortap("check", "--inputs", *files, "scaled.onnx").status == 0


@pytest.mark.parametrize(("real", "whole"), [(">f8", "i8"), ("f2", "i1"), ("f8", "f8")])
def test_another_width_is_cast_with_a_note(real, whole):
    files = npz(X.astype(real), COUNTS.astype(whole))
    assert np.array_equal(product(*flags(files))[0], X * COUNTS)
    warnings = tensortap("check", "scaled.onnx", "--json", *flags(files)).json["warnings"]
    assert f"'x' from in.npz was cast from {np.dtype(real).name} to float32" in warnings[0]


def test_bfloat16_is_read_from_npy_although_it_has_lost_its_dtype():
    save_onnx("half.onnx", "g (bfloat16[2, 3] x) => (float[2, 3] y) { y = Cast<to = 1>(x) }")
    files = npy(x=X.astype(ml_dtypes.bfloat16))
    assert tensortap("get", "half.onnx", "y", "-o", "y.npy", *flags(files)).status == 0
    assert np.array_equal(np.load("y.npy"), X)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def cut(files):
    return written(files[0], Path(files[0]).read_bytes()[:-9])


REFUSED = {
    "missing": (lambda: ["nope.npy"], ["nope.npy", "does not exist"]),
    "folder": (lambda: ["."], ["holds no input file"]),
    "empty": (lambda: written("in.npy", ""), ["in.npy", "empty"]),
    "lfs": (lambda: written("in.npz", "version https://git-lfs.github.com/spec/v1"), ["LFS"]),
    "kind": (lambda: written("in.csv", "1,2"), ["in.csv", ".npz"]),
    "cut npy": (lambda: cut(npy(x=X)), ["x.npy", "damaged"]),
    "cut npz": (lambda: cut(npz(**NAMED)), ["in.npz", "damaged"]),
    "cut pt": (lambda: cut(pt(torch.ones(3))), ["in.pt", "damaged"]),
    "cut pb": (lambda: cut(pb("x.pb", X)), ["x.pb", "damaged"]),
    "cut safetensors": (lambda: cut(SAME["safetensors"]()), ["in.safetensors", "damaged"]),
    "cut json": (lambda: cut(SAME["json"]()), ["in.json", "line 1"]),
    "name": (lambda: npz(x=X, count=COUNTS), ["'count'", "counts (int32[batch, 3])"]),
    "twice": (lambda: npz(**NAMED) + npy(x=X), ["'x'", "both"]),
    "key twice": (lambda: written("in.json", '{"x": [1], "x": [2]}'), ["'x' twice"]),
    "rank": (lambda: npz(X[0], COUNTS), ["'x'", "in.npz", "rank 2, not 1"]),
    "size": (lambda: npz(X.T, COUNTS), ["'x'", "axis 1 must have size 3"]),
    "order": (lambda: npy(a=X), ["a.npy", "not clear"]),
    "too many": (lambda: npz(X, COUNTS, X), ["too many"]),
    "overflow": (lambda: npz(X, COUNTS.astype("i8") << 40), ["'counts'", "does not fit int32"]),
    "wraps": (lambda: npz(X, np.full((2, 3), 2**32 - 1, "u4")), ["does not fit int32"]),
    "fraction": (lambda: npz(X, X), ["0.5", "does not fit int32"]),
    "huge": (lambda: npz(X.astype("f8") * 1e300, COUNTS), ["does not fit float32"]),
    "bigint": (lambda: written("in.json", json.dumps({"counts": [[2**70] * 3]})), ["not fit"]),
    "ragged": (lambda: written("in.json", '{"x": [[1, 2, 3], [4]]}'), ["'x'", "differ in length"]),
    "null": (lambda: written("in.json", '{"x": [[1, null, 3]]}'), ["'x'", "null"]),
    "quoted": (lambda: written("in.json", '{"x": [["1", "2", "3"]]}'), ["'x'", "quotes"]),
    "word": (lambda: written("in.json", '{"x": [[1, "N/A", 3]]}'), ["'x'", "'N/A'"]),
    "comment": (lambda: written("in.json", "// x\n[1]"), ["line 1", "'// x'", "comments"]),
    "deep": (lambda: written("x.json", "[" * 99 + "1" + "]" * 99), ["limit is 32"]),
    "deeper": (lambda: written("x.json", "[" * 10**6), ["limit is 32"]),
    "pickled npy": (lambda: npy(x=np.array([Trap()])), ["x.npy", "pickled"]),
    "pickled npz": (lambda: npz(x=np.array([Trap()])), ["in.npz", "pickled"]),
    "pickle as npy": (lambda: written("x.npy", pickle.dumps(Trap())), ["x.npy", "not a .npy"]),
    "pickled pt": (lambda: pt(Trap()), ["in.pt", "weights_only"]),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_input_file_is_named_with_its_cause(case):
    make, words = REFUSED[case]
    tensortap("check", "scaled.onnx", *flags(make())).refused(*words)
    assert not Path("sprung").exists()


def test_generated_inputs_are_seeded_and_announced():
    first, out = product()
    assert first.shape == (2, 3) and "generated with seed 0" in out
    assert np.array_equal(product()[0], first)
    assert not np.array_equal(product("--seed", "1")[0], first)
    assert "generated" in tensortap("check", "scaled.onnx", "--json").json["warnings"][0]


def test_a_named_dimension_is_shared_with_the_generated_inputs():
    assert product("--input-shapes", "x:[7,3]")[0].shape == (7, 3)
    assert product("--input-shapes", "x:[5,3]", "counts:[1,3]")[0].shape == (5, 3)
    value, out = product(*flags(npy(x=np.ones((9, 3), "f4"))))
    assert value.shape == (9, 3) and "seed 0: counts int32[9, 3]." in out


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ("x:[1000000000000,3]", ["too large", "268,435,456"]),
        ("x:[2]", ["rank 2"]),
        ("x:[2,-3]", ["'-3' is not a size"]),
        ("y:[2,3]", ["'y'", "counts"]),
        ("[2,3]", ["name"]),
        ("x:2x3", ["NAME:[SIZES]"]),
    ],
)
def test_bad_shapes(shapes, words):
    tensortap("check", "scaled.onnx", "--input-shapes", shapes).refused(*words)


def test_files_replace_the_inputs_of_a_builder():
    files = npy(batch=np.full((3, 8), 0.5))
    outcome = tensortap("get", "mlp.py:half", "x", "--backend", "fx", *flags(files))
    assert "bfloat16[3, 8]" in outcome.out and "min 0.5, max 0.5" in outcome.out
    wrong = flags(npy(narrow=np.ones((3, 7), "f4")))
    outcome = tensortap("check", "mlp.py:build", "--backend", "fx", *wrong)
    outcome.refused("cannot be multiplied", "x float32[3, 7] from narrow.npy")
    shaped = tensortap("get", "mlp.py:build", "x", "--backend", "fx", "--input-shapes", "x:[5,8]")
    assert "float32[5, 8]" in shaped.out


def test_an_exported_program_with_nested_constant_and_keyword_inputs():
    class Model(torch.nn.Module):
        def forward(self, pair, times, *, shift):
            return (pair[0] - pair[1]) * times + shift

    rows = torch.export.Dim("rows", min=4)
    program = torch.export.export(
        Model(),
        ([torch.ones(5, 3), torch.ones(5, 3)], 2),
        {"shift": torch.ones(3)},
        dynamic_shapes={"pair": [{0: rows}, {0: rows}], "times": None, "shift": None},
    )
    torch.export.save(program, "model.pt2")
    outcome = tensortap("check", "model.pt2", "--backend", "fx", "--json")
    assert outcome.status == 0 and "pair_0 float32[5, 3]" in outcome.json["warnings"][0]
    files = npz(np.full((6, 3), 5.0), np.ones((6, 3)), np.ones(3))
    outcome = tensortap("get", "model.pt2", "-1", "--backend", "fx", *flags(files))
    assert "float32[6, 3]" in outcome.out and "min 9, max 9" in outcome.out


def files_for(step):
    npz(name=f"samples/sample{step}.npz", x=X[:step], counts=COUNTS[:step])


def folders_for(step):
    Path(f"samples/{step}").mkdir()
    npy(**{f"samples/{step}/{name}": array[:step] for name, array in NAMED.items()})


def data_sets_for(step):
    Path(folder := f"samples/test_data_set_{step}").mkdir()
    for name, array in [("input_0", X), ("input_1", COUNTS), ("output_0", X)]:
        pb(f"{folder}/{name}.pb", array[:step])


@pytest.mark.parametrize("save", [files_for, folders_for, data_sets_for])
def test_a_folder_has_a_call_in_each_entry(save):
    Path("samples").mkdir()
    written("samples/.DS_Store", "other"), written("samples/README.txt", "other")
    for step in (1, 2, 10):
        save(step)
    report = tensortap("check", "scaled.onnx", "--inputs", "samples", "--json").json
    assert (report["verdict"], report["calls"], report["warnings"]) == ("match", 3, [])
    tensortap("get", "scaled.onnx", "y", "--inputs", "samples").refused("holds 3 calls")


def test_the_calls_of_a_folder_are_in_natural_order():
    Path("samples").mkdir()
    for step in (10, 9, 1):
        np.save(f"samples/batch{step}.npy", step)
    assert [int(np.load(x)) for (x,) in Samples(["samples"]).calls(list)] == [1, 9, 10]
