"""A model in llama.cpp: its options, its contexts and its tokenizer."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import llama_cpp
import numpy as np

from tensortap._compilers.llama import file, library
from tensortap._core.aborts import Aborted
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._models.sequences import TokenCalls
from tensortap._observe.select import closest_first

# It gets a node's address, and whether it is asked if it wants the node or told that it has run.
Callback: TypeAlias = Callable[[int, bool], bool]
_CELLS = 256  # a sequence's share of the cache is a multiple of it
_TYPES = {kind.name.lower(): kind.value for kind in gguf.GGMLQuantizationType}
_FIELDS: dict[str, Any] = {
    name: kind
    for struct in (llama_cpp.llama_model_params, llama_cpp.llama_context_params)
    for name, kind, *_ in struct._fields_
    if getattr(kind, "_type_", "") in tuple("iIlLqQf?") and name not in ("vocab_only", "no_alloc")
}


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """With numbers for the names of types and of other choices."""
    found = {}
    for name, given in options.items():
        if name not in _FIELDS:
            closest = ", ".join(closest_first(str(name), list(_FIELDS))[:4])
            raise Error(f"{name!r} is not an option of llama.cpp. The closest are: {closest}.")
        prefix = f"LLAMA_{name.upper()}_"
        own = {k[len(prefix) :].lower(): x for k, x in vars(llama_cpp).items() if prefix in k}
        choices = _TYPES if name in ("type_k", "type_v") else own
        value = choices.get(given.lower()) if isinstance(given, str) else given
        is_float = _FIELDS[name] is ctypes.c_float
        fits = isinstance(value, int) and _FIELDS[name](value).value == value
        fits |= is_float and isinstance(value, int | float)
        if not fits or (choices and value not in choices.values()):
            takes = f"one of {', '.join(choices)}" if choices else f"a {_FIELDS[name].__name__[2:]}"
            raise Error(f"The option {name} takes {takes}, not {given!r}.")
        found[name] = value
    return found


def _filled(params: Any, options: Mapping[str, Any]) -> Any:
    for name in options.keys() & dict(params._fields_):
        setattr(params, name, options[name])
    return params


def _decode(context: Any, rows: list[list[int]]) -> int:
    batch = llama_cpp.llama_batch_init(len(rows), 0, 1)
    batch.n_tokens = len(rows)
    for at, row in enumerate(rows):
        batch.token[at], batch.pos[at], batch.seq_id[at][0] = row
        batch.n_seq_id[at] = batch.logits[at] = 1
    status = llama_cpp.llama_decode(context, batch)
    llama_cpp.llama_batch_free(batch)
    return int(status)


class Runtime:
    """A file that is loaded when it first runs. `options` are `checked`."""

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        self.path, self.options, self.weights = path, options, file.weights_of(path)
        self._model: Any = None
        self._idle: dict[bool, tuple[object, Any]] = {}  # with a callback and without
        self._runs: list[tuple[Any, list[BaseException]]] = []  # a callback may start another
        self._cb_eval = llama_cpp.ggml_backend_sched_eval_callback(self._on_node)

    def _on_node(self, address: int, asks: bool, _: object) -> bool:
        """It keeps what the callback raises, since the library would go on to stale logits."""
        callback, errors = self._runs[-1]
        try:
            return asks if errors else callback(address, asks)
        except BaseException as error:
            errors.append(error)
            return asks  # to want a node and then refuse it ends the graph

    def _vocabulary(self) -> Any:
        if not self._model:
            llama_cpp.llama_backend_init()
            params = _filled(llama_cpp.llama_model_default_params(), self.options)
            self._model = llama_cpp.llama_model_load_from_file(os.fsencode(self.path), params)
            if not self._model:
                raise library.logged(f"llama.cpp cannot load {self.path}")
        return llama_cpp.llama_model_get_vocab(self._model)

    def guarded(self, tokens: TokenCalls, callback: Callback | None = None) -> Array:
        run = functools.partial(self.logits, tokens, callback)
        try:
            return library.guarded(run, f"llama.cpp cannot run {self.path}")
        except Aborted as error:
            self._model, self._idle, self._runs = None, {}, []
            odd = [k for k, x in self.weights.items() if len(x.shape) == 1 and x.kind != file.F32]
            hint = f"\nVectors must be stored as F32, and {odd[0]} is not." if odd else ""
            raise Error(f"{error}{hint}") from None

    def logits(self, tokens: TokenCalls, callback: Callback | None = None) -> Array:
        """A row for each token of the last call, from an empty cache. It may end the process."""
        width = llama_cpp.llama_vocab_n_tokens(self._vocabulary())
        if tokens.calls.max() >= width:
            raise Error(f"{self.path} has {width:,} tokens, and no token {tokens.calls.max()}.")
        (sizes, context), errors = self._context(tokens.real, callback), list[BaseException]()
        self._runs.append((callback, errors))
        try:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
            for rows in tokens.batches():
                status = _decode(context, rows)
                if errors or status:
                    raise errors[0] if errors else library.logged(f"{self.path} cannot be decoded")
            if not (found := llama_cpp.llama_get_logits(context)):
                raise Error(f"{self.path} yields no logits. Only language models can be run.")
            return np.ctypeslib.as_array(found, (len(rows), width)).copy()
        finally:
            self._runs.pop()
            if self._idle.setdefault(bool(callback), (sizes, context))[1] is not context:
                llama_cpp.llama_free(context)

    def _context(self, real: Array, callback: Callback | None) -> tuple[object, Any]:
        """The defaults grow to hold the tokens, and shrink to the processors that there are."""
        params = llama_cpp.llama_context_default_params()
        rows = max(real.shape[1], self.options.get("n_seq_max", 1))
        cells = rows * -(-int(real.sum((0, 2)).max()) // _CELLS) * _CELLS
        least = {"n_seq_max": real.shape[1], "n_batch": int(real.sum((1, 2)).max())}
        for name, size in {**least, "n_ctx": int(real.sum())}.items():
            if 0 < self.options.get(name, size) < size:
                raise Error(f"These inputs need {name} to be at least {size}. Leave it out.")
        sizes = {k: max(x, getattr(params, k)) for k, x in {**least, "n_ctx": cells}.items()}
        known, context = self._idle.pop(bool(callback), (None, None))
        if known != sizes:
            llama_cpp.llama_free(context)
            limit = os.environ.get("OMP_NUM_THREADS", "")
            threads = min(params.n_threads, int(limit) if limit.isdigit() else os.cpu_count() or 1)
            params.n_threads = params.n_threads_batch = max(threads, 1)
            params.cb_eval = self._cb_eval if callback else params.cb_eval
            _filled(params, {**sizes, **self.options})
            if not (context := llama_cpp.llama_init_from_model(self._model, params)):
                raise library.logged(f"llama.cpp cannot make a context for {self.path}")
        return sizes, context

    def close(self) -> None:
        """It is loaded again if it runs again."""
        with library.quiet():
            while self._idle:
                llama_cpp.llama_free(self._idle.popitem()[1][1])
            llama_cpp.llama_model_free(self._model)
        self._model = None


def tokenized(path: Path, texts: Sequence[str]) -> list[list[int]] | None:
    """By the file's own tokenizer, with its special tokens. None if it has none."""

    def tokenize(text: bytes) -> list[int]:
        found = (llama_cpp.llama_token * (4 * len(text) + 8))()
        count = llama_cpp.llama_tokenize(vocabulary, text, len(text), found, len(found), True, True)
        return list(found[:count])

    runtime = Runtime(Path(path), {"vocab_only": True})
    failure = f"llama.cpp cannot tokenize with {path}"
    vocabulary = library.guarded(runtime._vocabulary, failure)
    has_one = llama_cpp.llama_vocab_type(vocabulary) != llama_cpp.LLAMA_VOCAB_TYPE_NONE
    encoded = (text.encode(errors="replace") for text in texts)
    found = library.guarded(lambda: list(map(tokenize, encoded)), failure) if has_one else None
    runtime.close()
    return found
