"""`check`, `load` and `invariance` on GGUF files, in the real llama.cpp."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
from compilers.conformance.test_looking_inside import (  # noqa: F401
    test_calls_are_counted,
    test_get_output_explains_a_bad_name_or_index,
    test_get_output_stops_early,
    test_steps_are_numbered_and_their_names_are_unique,
    test_the_callback_gets_every_value_in_order,
    test_the_log_has_one_record_for_each_step_of_each_run,
)
from compilers.llama import to_gguf
from compilers.llama.architectures import IDS, NAMES, PADDED, ROWS, file_of, model_of
from compilers.llama.planting import wrong_kernel

import tensortap as tt
from tensortap._compilers.llama import operators

pytestmark = pytest.mark.slow
CLEARED = ("match", "benign")


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return file_of("llama", tmp_path_factory.mktemp("gguf"), "Q4_0")


@pytest.fixture(scope="module")
def program(quantized):
    return tt.load(quantized, IDS)


def assert_cleared(report):
    assert report.verdict in CLEARED and report.undisturbed, report
    assert report.coverage.checked == report.coverage.steps > 50, report


@pytest.mark.parametrize("architecture", NAMES)
def test_each_node_of_an_architecture_is_checked(architecture, tmp_path):
    assert_cleared(tt.check(file_of(architecture, tmp_path, "Q4_K_M"), IDS))


@pytest.mark.parametrize(
    "kind", ["F16", "BF16", "Q8_0", "F32", "Q4_1", "Q5_0", "Q2_K", "Q3_K_S", "Q6_K", "IQ4_NL"]
)
@pytest.mark.sampled(every=4)
def test_the_kernels_of_a_type_are_cleared(kind, tmp_path):
    assert_cleared(tt.check(file_of("llama", tmp_path, kind), IDS))


@pytest.mark.parametrize(
    "options",
    [
        {"n_ubatch": 8},
        {"flash_attn_type": "disabled"},
        {"type_k": "q8_0", "type_v": "q8_0"},
        {"kv_unified": True, "type_k": "bf16", "type_v": "bf16"},
    ],
)
def test_a_padded_batch_is_cleared_with_any_cache(quantized, options):
    assert_cleared(tt.check(quantized, PADDED, options=options))


def test_a_gelu_far_below_zero_may_underflow_and_still_be_found_wrong(tmp_path):
    def one_channel_far_below(settings, tensors):
        tensors["blk.0.ffn_up.bias"][7] = -9

    report = tt.check(path := file_of("gpt2", tmp_path, "Q4_0", one_channel_far_below), IDS)
    assert_cleared(report)
    assert not report.warnings
    with wrong_kernel("GELU", factor=1.02):
        assert tt.check(path, IDS).culprit.ops == ("GELU",)


def test_the_defaults_grow_to_hold_the_tokens(quantized):
    assert_cleared(tt.check(quantized, {"input_ids": np.arange(600)[None] % 320}))


@pytest.mark.parametrize(
    "kind, name", [("MUL_MAT", "ffn_up-1"), ("ROPE", "Kcur-0"), ("RMS_NORM", "norm-1")]
)
def test_a_wrong_kernel_is_named(quantized, kind, name):
    with wrong_kernel(kind, name):
        report = tt.check(quantized, IDS)
    assert (report.verdict, report.culprit.stage) == ("fault", "codegen"), report
    assert report.culprit.ops == (kind,) and report.culprit.values[0].startswith(name), report


def test_a_wrong_attention_has_a_workaround(quantized):
    with wrong_kernel("FLASH_ATTN_EXT"):
        report = tt.check(quantized, IDS)
    assert report.culprit.ops == ("FLASH_ATTN_EXT",), report
    assert report.workaround.verified and "flash_attn_type" in report.workaround.text, report


def test_an_operation_without_a_formula_is_unchecked_and_hides_no_fault(quantized, monkeypatch):
    monkeypatch.delitem(operators.OPERATORS, "SWIGLU")
    report = tt.check(quantized, IDS)
    assert report.verdict == "inconclusive" and len(report.unchecked) == 2, report
    assert "SWIGLU" in str(report)
    assert tt.compare(model_of("llama"), quantized, IDS).verdict == "inconclusive"
    with wrong_kernel("MUL_MAT", "result_output"):
        assert tt.check(quantized, IDS).culprit.values == ("result_output",)


def test_observing_changes_no_bit_of_a_run_without_tensortap(program, quantized):
    values = {}
    logits = program.run(callback=values.__setitem__)
    assert np.array_equal(logits, to_gguf.logits(quantized, IDS["input_ids"]))
    program.run({"input_ids": ROWS[1:]})  # reuses every buffer
    for name in ("Qcur-0", "l_out-1", "cache_k_l1 (view)"):
        assert np.array_equal(program.get_output(name), values[name])


def test_each_row_is_a_sequence_and_the_mask_drops_tokens(program, quantized):
    logits = program.run(PADDED)
    assert not logits[1, :4].any()
    assert to_gguf.distance(logits[1, 4:], to_gguf.logits(quantized, ROWS[1:, 4:])) < 0.05


def test_a_callback_may_raise_or_run_the_program_again(program):
    before, found = program.run(), []
    with pytest.raises(ZeroDivisionError):
        program.run(callback=lambda name, value: 1 / 0, select="blk.1.*")

    def again(name, value):
        found.append(np.array_equal(program.get_output(name), value))

    assert np.array_equal(program.run(callback=again, select="l_out-0"), before)
    assert found == [True]


def test_results_do_not_depend_on_the_batch_or_the_cache(quantized):
    report = tt.invariance(quantized, PADDED)
    assert report.verdict in CLEARED and "cache (" in str(report), report


def test_a_kernel_that_is_wrong_only_for_single_tokens_shows_with_the_cache(quantized):
    with wrong_kernel("MUL_MAT", "ffn_up-1", factor=1.2, tokens=1):
        assert tt.check(quantized, IDS).verdict in CLEARED
        report = tt.invariance(quantized, IDS, to="cache")
    assert (report.verdict, report.culprit.kind) == ("fault", "cache"), report
    assert report.culprit.module == "blk.1.ffn_up", report


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        ({"input_ids": [[320]]}, {}, "has 320 tokens, and no token 320"),
        ({"input_ids": [[-3]]}, {}, "none below 0"),
        ({"input_ids": [1, 2]}, {}, "rank 2"),
        ({"input_ids": [[1.5]]}, {}, "int64"),
        ({"input_ids": [[1]], "attention_mask": [[0]]}, {}, "not masked"),
        ({"input_ids": [[1]], "position_ids": [[5]]}, {}, "Leave out the position_ids"),
        (IDS, {"n_batch": 4}, "n_batch to be at least 13"),
        (IDS, {"type_v": "f17"}, "one of f32, f16"),
        (IDS, {"n_thread": 1}, "closest are: n_threads"),
        (IDS, {"type_v": "q8_0", "flash_attn_type": "disabled"}, "cannot make a context.*flash"),
    ],
)
def test_bad_input_is_an_error(quantized, inputs, options, message):
    with pytest.raises(tt.Error, match=message):
        tt.check(quantized, inputs, options=options)


@pytest.mark.parametrize("size", [0, 100, 200_000])
def test_a_truncated_file_is_an_error(quantized, size, tmp_path, capfd):
    (cut := tmp_path / "cut.gguf").write_bytes(quantized.read_bytes()[:size])
    with pytest.raises(tt.Error, match=r"cut\.gguf.*it again"):
        tt.check(cut, IDS)
    assert not capfd.readouterr().err


def test_an_unknown_architecture_is_an_error(tmp_path):
    path = to_gguf.write(tmp_path / "m.gguf", "camel", {}, {"x": np.ones(4, np.float32)})
    with pytest.raises(tt.Error, match=r"m\.gguf.*unknown model architecture: 'camel'"):
        tt.check(path, IDS)


def test_a_failed_assertion_leaves_python_running(quantized, tmp_path, monkeypatch):
    add = gguf.GGUFWriter.add_tensor

    def with_a_norm_in_half(writer, name, data, raw_dtype):
        is_cast = name == "output_norm.weight"
        add(writer, name, *(data.astype(np.float16),) if is_cast else (data, None, raw_dtype))

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", with_a_norm_in_half)
    bad = file_of("llama", tmp_path)
    script = f"""if True:
        import tensortap as tt
        try:
            tt.check({str(bad)!r}, [[[1, 2]]], options={{"n_threads_batch": 2}})
        except tt.Error as error:
            print(error)
        print(tt.check({str(quantized)!r}, [[[1, 2]]]).verdict)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "fails an assertion" in done.stdout and "output_norm.weight" in done.stdout
    assert done.stdout.split()[-1] in CLEARED
