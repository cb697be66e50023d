"""Observing SmolLM2 in llama.cpp, and holding its GGUF file to it."""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np

import tensortap as tt
from benchmarks import models
from benchmarks.measure import Row, in_new_process, paired, peak_memory
from benchmarks.observing import ignore

TOKENS = 19


def observe(kind):
    ids = models.example("SmolLM2", TOKENS)
    with _file(kind) as path, _decoder(path, ids) as decode:
        program = tt.load(path, {"input_ids": ids}, options={"n_threads_batch": 1})
        assert np.array_equal(program.run(), decode())
        lent = paired(lambda: program.run(callback=ignore, copy=False), decode)
        copied = paired(lambda: program.run(callback=ignore), decode)
    return [
        Row(f"llama.cpp, {kind}: empty callback", "SmolLM2", copied, 1.15),
        Row(f"llama.cpp, {kind}: the same with copy=False", "SmolLM2", lent, 1.15),
    ]


def memory_of_compare(kind):
    with _file(kind) as path:
        both, ours = (in_new_process(_memory_of, x, path) for x in (False, True))
    remark = f"{ours >> 10:,} MB"
    return [Row(f"compare with its {kind} file, peak memory", "SmolLM2", ours / both, 1.3, remark)]


def _memory_of(compares, path):
    import torch

    model, ids = models.in_torch("SmolLM2")[0].inner, models.example("SmolLM2", TOKENS)
    if compares:
        assert tt.compare(model, path, {"input_ids": ids}).verdict == "benign"
    else:
        with torch.no_grad(), _decoder(path, ids) as decode:
            assert model(torch.from_numpy(ids)).logits.shape == decode().shape
    return peak_memory()


@contextlib.contextmanager
def _file(kind):
    with tempfile.TemporaryDirectory() as folder:
        yield in_new_process(_convert, kind, Path(folder))


def _convert(kind, folder):
    from tests.compilers.llama import to_gguf

    path = to_gguf.convert(models.in_torch("SmolLM2")[0].inner, folder / "F16.gguf", "F16")
    return path if kind == "F16" else to_gguf.quantize(path, folder / f"{kind}.gguf", kind)


@contextlib.contextmanager
def _decoder(path, ids):
    """A plain decode on one thread, with the model loaded and its context made."""
    import llama_cpp as llama
    from tests.compilers.llama.to_gguf import quiet

    with quiet():
        llama.llama_backend_init()
        loading, params = llama.llama_model_default_params(), llama.llama_context_default_params()
        params.n_threads_batch = 1
        model = llama.llama_model_load_from_file(os.fsencode(path), loading)
        context, batch = (
            llama.llama_init_from_model(model, params),
            llama.llama_batch_init(ids.size, 0, 1),
        )
        shape = *ids.shape, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        batch.n_tokens = ids.size
        for at, token in enumerate(ids[0].tolist()):
            batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0

        def decode():
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
            assert llama.llama_decode(context, batch) == 0
            return np.ctypeslib.as_array(llama.llama_get_logits(context), shape).copy()

        yield decode
