"""What the bindings lack of ggml, and a way to call it that survives a failed assertion."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, TypeVar

import llama_cpp
from llama_cpp._ggml import libggml

from tensortap._core import aborts
from tensortap._core.errors import Error

_T = TypeVar("_T")
_ERROR_LEVEL = 4


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4)),
        *(("op", c_int), ("op_params", ctypes.c_int32 * 16), ("flags", ctypes.c_int32)),
        *(("src", c_void_p * 10), ("view_src", c_void_p), ("view_offs", c_size_t)),
        *(("data", c_void_p), ("name", ctypes.c_char * 64)),
    )


class InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


def unsupported(why: str) -> Error:
    return Error(f"llama-cpp-python {llama_cpp.__version__} will not do: {why}. Install 0.3.38.")


def _function(name: str, result: Any, *arguments: Any) -> Any:
    try:
        return ctypes.CFUNCTYPE(result, *arguments)((name, libggml))
    except AttributeError as error:
        raise unsupported(f"its ggml lacks {name}") from error


name_address = _function("ggml_get_name", c_void_p, c_void_p)
op_desc = _function("ggml_op_desc", c_char_p, c_void_p)
nbytes = _function("ggml_nbytes", c_size_t, c_void_p)
is_host = _function("ggml_backend_buffer_is_host", c_bool, c_void_p)
tensor_get = _function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
block_size = functools.cache(_function("ggml_blck_size", c_int64, c_int))
type_size = functools.cache(_function("ggml_type_size", c_size_t, c_int))
type_name = functools.cache(_function("ggml_type_name", c_char_p, c_int))
open_header = _function("gguf_init_from_file", c_void_p, c_char_p, InitParams)
free_header = _function("gguf_free", None, c_void_p)
write_header = _function("gguf_write_to_file", c_bool, c_void_p, c_char_p, c_bool)
data_offset = _function("gguf_get_data_offset", c_size_t, c_void_p)
tensor_count = _function("gguf_get_n_tensors", c_int64, c_void_p)
tensor_name = _function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
tensor_type = _function("gguf_get_tensor_type", c_int, c_void_p, c_int64)
tensor_sizes = _function("gguf_get_tensor_ne", ctypes.POINTER(c_int64), c_void_p, c_int64)
tensor_offset = _function("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
set_tensor_type = _function("gguf_set_tensor_type", None, c_void_p, c_char_p, c_int)
_HANDLERS = [  # of a failed assertion, and of std::terminate
    (_function(name, c_void_p, c_void_p), ctypes.CFUNCTYPE(None, *takes)(aborts.handler))
    for name, takes in [("ggml_set_abort_callback", [c_char_p]), ("_ZSt13set_terminatePFvvE", [])]
]
_errors: list[str] = []  # that the library has logged
_one_at_a_time = threading.RLock()


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The library's log is kept for `logged`, and not printed."""
    with _one_at_a_time:
        before = llama_cpp.llama_log_callback(), c_void_p()
        llama_cpp.llama_log_get(*map(ctypes.byref, before))
        llama_cpp.llama_log_set(_log, None)
        _errors.clear()
        try:
            yield
        finally:
            llama_cpp.llama_log_set(*before)


def logged(failure: str) -> Error:
    """With the first error of the log, since later ones only repeat that something failed."""
    return Error(f"{failure}: {_errors[0].split(': ', 1)[-1]}" if _errors else f"{failure}.")


def guarded(run: Callable[[], _T], failure: str) -> _T:
    """As `aborts.survived`. The handlers stay after an abort, for the library's other threads."""
    with quiet():
        before = [install(handler) for install, handler in _HANDLERS]
        try:
            return aborts.survived(run, failure)
        except aborts.Aborted:
            before.clear()
            raise
        finally:
            for (install, _), handler in zip(_HANDLERS, before, strict=False):
                install(handler)
