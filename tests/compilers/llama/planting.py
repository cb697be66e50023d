"""Wrong kernels in the real llama.cpp, whether or not anything observes it."""

import contextlib
import ctypes

import llama_cpp
import numpy as np
import pytest

from tensortap._compilers.llama.library import Tensor, op_desc


@contextlib.contextmanager
def wrong_kernel(kind, name="", factor=1.01, tokens=None):
    """The results of that operation, in nodes whose names start so, are too large.

    With `tokens`, only a kernel for that many is wrong.
    """
    make_context, callbacks = llama_cpp.llama_init_from_model, []

    def with_fault(model, params):
        given = params.cb_eval
        own = type(given).from_buffer_copy(given) if given else lambda node, asks, _: not asks
        is_wanted = False

        def callback(node, asks, data):
            nonlocal is_wanted
            tensor = Tensor.from_address(node)
            is_wrong = op_desc(node).decode() == kind and tensor.name.decode().startswith(name)
            is_wrong &= tokens in (None, tensor.ne[1])
            if asks:
                is_wanted = own(node, True, data)
                return is_wanted or is_wrong
            if is_wrong:
                numbers = (ctypes.c_float * np.prod(tensor.ne)).from_address(tensor.data)
                np.ctypeslib.as_array(numbers)[:] *= factor
            return own(node, False, data) if is_wanted else True

        callbacks.append(type(given)(callback))
        params.cb_eval = callbacks[-1]
        return make_context(model, params)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llama_cpp, "llama_init_from_model", with_fault)
        yield
