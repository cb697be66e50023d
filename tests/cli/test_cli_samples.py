"""Folders of samples: nothing is swapped, passed over in silence, or held all at once."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from cli.command import save_onnx, tensortap


@pytest.fixture(autouse=True)
def difference():
    save_onnx(
        "m.onnx", "g (float[1] image, float[1] depth) => (float[1] y) {y = Sub(image, depth)}"
    )


def save(name, array):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    np.save(name, np.float32(array))


def result(*inputs):
    outcome = tensortap("get", "m.onnx", "y", "-o", "y.npy", *(f"--inputs={x}" for x in inputs))
    assert outcome.status == 0, outcome
    return np.load("y.npy").item()


@pytest.mark.parametrize("names", [("image_0", "depth_0"), ("Image", "Depth"), ("b1", "a2")])
def test_the_alphabet_does_not_order_inputs(names):
    for name in names:
        save(f"samples/0/{name}", [1])
    tensortap("check", "m.onnx", "--inputs", "samples").refused("not clear", "image, depth")


@pytest.mark.parametrize(
    "names",
    [("0/x9", "0/x10"), ("0/1_rgb", "0/2_far"), ("0/rgb", "0/depth"), ("image", "depth")],
)
def test_numbers_and_names_do(names):
    save(f"samples/{names[0]}", [10]), save(f"samples/{names[1]}", [1])
    assert result("samples") == 9


def test_a_file_for_all_calls_keeps_its_place():
    save("shared", [10]), save("samples/a", [1])
    assert (result("shared.npy", "samples"), result("samples", "shared.npy")) == (9, -9)


def test_what_is_not_read_is_named():
    for name in ("0/image", "0/depth", "1/deeper/image", "__2/image"):
        save(f"samples/{name}", [1])
    Path("samples/3").mkdir(), Path("samples/4.csv").touch()
    report = tensortap("check", "m.onnx", "--inputs", "samples", "--json").json
    assert report["calls"] == 2
    assert "samples/4.csv, samples/1/deeper, samples/3." in report["warnings"][0]
    Path("samples/0/gone.npy").symlink_to("nowhere")
    tensortap("check", "m.onnx", "--inputs", "samples").refused("gone.npy does not exist")


@pytest.mark.parametrize(
    "words", ["check a.onnx", "compare a.onnx a.onnx", "compare a.onnx b.onnx"]
)
def test_memory_does_not_grow_with_the_samples(words):
    size, head = 20_000, "g (float[n] x) => (float[n] y)"
    save_onnx("a.onnx", f"{head} {{ y = Neg(x) }}")
    save_onnx("b.onnx", f"{head} {{ h = Cast<to=10>(x) z = Neg(h) y = Cast<to=1>(z) }}")
    peaks = []
    for count in (2, 2, 40):
        for at in range(count):
            save(f"of{count}/{at}", np.linspace(0, 1, size))
        tracemalloc.start()
        outcome = tensortap(*words.split(), "--inputs", f"of{count}", "--json")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert outcome.json["calls"] == count
    assert peaks[2] - peaks[1] < 15 * 4 * size
