"""The commands on GGUF files, and SmolLM2 with its tokenizer."""

import functools
import json

import numpy as np
import pytest
import torch
import transformers as hf
from cli.command import tensortap
from compilers.llama import to_gguf
from compilers.llama.architectures import IDS, file_of
from compilers.llama.planting import wrong_kernel

import tensortap as tt

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The ferry leaves the harbour at 7:45, unless the fog is too thick."


def smol_file(path, **keywords):
    model = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    add = functools.partial(to_gguf.add_tokenizer, tokenizer=tokenizer, **keywords)
    return to_gguf.convert(model, path, "F16", tokenizer=add)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return smol_file(tmp_path_factory.mktemp("smol") / "F16.gguf")


@pytest.mark.parametrize("kind", ["Q4_K_M", "F16", "Q8_0", "Q4_0"])
@pytest.mark.long
def test_a_pretrained_model_is_cleared(smol, kind, tmp_path):
    path = smol if kind == "F16" else to_gguf.quantize(smol, tmp_path / "m.gguf", kind)
    for words in (["check"], ["compare", "--budget=0", f"hf:{SMOL}"]):
        report = json.loads(tensortap(*words, path, "--text", TEXT, "--json").out)
        assert report["verdict"] in ("match", "benign") and not report["unchecked"], report


def test_a_tokenizer_that_adds_a_token_is_named(tmp_path):
    path = smol_file(tmp_path / "m.gguf", adds_first=True)
    done = tensortap("compare", f"hf:{SMOL}", path, "--text", TEXT)
    assert done.status == 1 and "Only one of them adds a special first token" in done.out


def test_recordings_of_two_builds_part_at_the_wrong_kernel(tmp_path):
    path = file_of("llama", tmp_path, "Q4_0")
    np.save(ids := tmp_path / "input_ids.npy", IDS["input_ids"])

    def record(name):
        assert not tensortap("trace", path, "--inputs", ids, "--record", tmp_path / name).status
        return tmp_path / name

    first, again = record("first"), record("again")
    with wrong_kernel("MUL_MAT", "ffn_up-1", factor=1.2):
        wrong = record("wrong")
    assert tt.diff(first, again).verdict == "match"
    report = tt.diff(first, wrong)
    assert (report.verdict, report.culprit.values) == ("diverged", ("ffn_up-1",)), report
