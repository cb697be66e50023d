"""Our own parsers give an answer or a tt.Error, whatever they are fed."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensortap as tt
from tensortap._cli.inputs import files, fitting
from tensortap._cli.model import parse_option
from tensortap._cli.sizes import parse_shapes, parse_size
from tensortap._core.inputs import InputSpec
from tensortap._observe.select import Candidate, Patterns

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def near(alphabet):
    """Mostly the characters that mean something to a parser."""
    return st.text(alphabet, max_size=24) | st.text(max_size=12)


@seeded
@given(near("x:[],; -1230²٣=\n"))
def test_shapes(text):
    with contextlib.suppress(tt.Error):
        assert all(length >= 0 for shape in parse_shapes([text]).values() for length in shape)


@seeded
@given(st.dictionaries(st.text("ab:/.0", min_size=1), st.lists(st.integers(0, 10**9), max_size=6)))
def test_shapes_round_trip(shapes):
    texts = [f"{name}:{lengths}" for name, lengths in shapes.items()]
    wanted = {name: tuple(lengths) for name, lengths in shapes.items()}
    assert parse_shapes(texts) == wanted
    assert parse_shapes([",".join(texts)] if texts else []) == wanted


@seeded
@given(near("0159.-eKkMGTiB ²"))
def test_sizes(text):
    with contextlib.suppress(tt.Error):
        assert parse_size(text) >= 0


@pytest.mark.parametrize(
    ("text", "size"), [("500", 500), ("2kB", 2000), ("1.5 GiB", 3 << 29), ("10m", 10**7)]
)
def test_units(text, size):
    assert parse_size(text) == size


@seeded
@given(near("k=[]{}()'\\1,:-\0"))
def test_options(text):
    with contextlib.suppress(tt.Error):
        assert parse_option(text)[0]


@seeded
@given(near("*?[]!^-\\/.:h3 \0"))
def test_patterns(pattern):
    candidate = Candidate("h", "block.3", (tt.Line("/a/h.py", 3),))
    with contextlib.suppress(tt.Error):
        selection = Patterns(pattern)
        selection.require_match([candidate])
        assert selection.matches(candidate)


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2)
documents = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("x"), inner)
)


def test_json_inputs():
    @seeded
    @given(documents, st.sampled_from(["float16", "uint8", "int64", "bool", "bfloat16", "O"]))
    def fits_or_is_refused(document, dtype):
        Path("in.json").write_text(json.dumps(document))
        spec = InputSpec("x", np.dtype(dtype), None)
        with contextlib.suppress(tt.Error):
            item = fitting.assign(files.read("in.json"), [spec])["x"]
            assert fitting.conform(item, spec, []).dtype == spec.dtype

    fits_or_is_refused()
