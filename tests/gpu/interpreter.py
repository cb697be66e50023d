"""Inductor's real Triton code, run on the CPU by Triton's interpreter.

Call `install()` before the first compile. Do not set TRITON_INTERPRET: Dynamo then cannot trace a
user's kernel.

Real: lowering, scheduling, fusion, the kernels' source, the wrapper, buffer reuse, philox.
Not real: tensors say `cpu`; library calls are the CPU's; libdevice is NumPy; programs run one after
another; nothing is autotuned; there are no streams, device guards or CUDA graphs. Launches are not
thread-safe. Keep tensors small: a variance of 65,536 elements takes about a minute.
"""

import atexit
import functools
import math
import os
import shutil
import tempfile
import types

import ml_dtypes
import numpy as np

_NUMPY_NAMES = {
    "acos": "arccos",
    "asin": "arcsin",
    "atan": "arctan",
    "atan2": "arctan2",
    "pow": "power",
    "acosh": "arccosh",
    "asinh": "arcsinh",
    "atanh": "arctanh",
    "nearbyint": "rint",
    "mul_rn": "multiply",
    "fast_tanhf": "tanh",
}
_SAME_NAMES = """ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan log log10 log1p
    log2 nextafter signbit sin sinh tan tanh trunc"""


def install():
    # Entries made here must never be served to an ordinary CPU compile.
    cache = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="triton-on-cpu-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    _interpret_kernels()
    _mend_interpreter()
    _numpy_for_libdevice()
    _schedule_as_for_a_gpu()


def _interpret_kernels():
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.runtime import interpreter

    class Driver:  # enough for Triton's front end, with which torch finds what a kernel writes
        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

        def get_benchmarker(self):
            return lambda call, quantiles=None, **_: [1.0] * len(quantiles) if quantiles else 1.0

    triton.runtime.driver.set_active(Driver())
    interpreted = functools.cache(interpreter.InterpretedFunction)
    patch_language, scopes = interpreter._patch_lang, []

    def launch(kernel, *args, grid, warmup=False, **kwargs):
        # The interpreter leaves patches behind, which would break the next use of the front end.
        try:
            with np.errstate(all="ignore"):
                return interpreted(kernel.fn).run(*args, grid=grid, warmup=warmup, **kwargs)
        finally:
            while scopes:
                scopes.pop().restore()

    def call(kernel, *args, **kwargs):
        if len(scopes) == 1:
            scopes.append(patch_language(tl.standard.cdiv.fn))  # `triton.language.core` too
        return interpreted(kernel.fn).rewrite()(*args, **kwargs)

    def remembering(function):
        scopes.append(patch_language(function))
        return types.SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = remembering
    triton.JITFunction.run, triton.JITFunction.__call__ = launch, call
    for name in ("sum", "max", "min", "argmax", "argmin", "cumsum", "ravel", "sigmoid", "softmax"):
        method = functools.partialmethod(lambda x, f, *a, **k: f(x, *a, **k), getattr(tl, name))
        setattr(tl.tensor, name, method)


def _mend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    # It reads the operands of an atomic operation as if none were broadcast.
    atomic = interpreter.InterpreterBuilder.create_atomic_rmw

    def dense_atomic(builder, kind, pointers, values, mask, *rest):
        dense = (type(x)(np.array(x.data, order="C"), x.dtype) for x in (pointers, values, mask))
        return atomic(builder, kind, *dense, *rest)

    interpreter.InterpreterBuilder.create_atomic_rmw = dense_atomic

    # It truncates to bfloat16, and takes its bits for an integer in other casts.
    cast = interpreter.InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, to):
        if tl.bfloat16 not in (source.dtype.scalar, to.scalar):
            return cast(builder, source, to)
        data = source.data
        data = data.view(ml_dtypes.bfloat16) if source.dtype.scalar == tl.bfloat16 else data
        if to.scalar == tl.bfloat16:
            data = data.astype(ml_dtypes.bfloat16).view(np.uint16)
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(to)), to.scalar)

    interpreter.InterpreterBuilder.cast_impl = rounding_cast


def _numpy_for_libdevice():
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def elementwise(function):
        def apply(*given):
            given = [interpreter.interpreter_semantic.to_tensor(x) for x in given]
            data = np.asarray(function(*(x.handle.data for x in given)))
            dtype = tl.int1 if data.dtype == bool else given[0].dtype
            handle = interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
            is_block = any(x.type.is_block() for x in given)
            return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if is_block else dtype)

        return apply

    functions = {name: getattr(np, name) for name in _SAME_NAMES.split()}
    functions |= {name: getattr(np, theirs) for name, theirs in _NUMPY_NAMES.items()}
    functions |= {name: np.vectorize(getattr(math, name)) for name in ("erf", "erfc", "lgamma")}
    functions["rsqrt"] = lambda x: 1 / np.sqrt(x)
    functions["fma"] = lambda a, b, c: a.astype(np.float64) * b + c
    for name, function in functions.items():
        setattr(libdevice, name, elementwise(function))


def _schedule_as_for_a_gpu():
    import triton
    from torch._inductor import config, graph, scheduler
    from torch._inductor.runtime import triton_helpers, triton_heuristics
    from torch._inductor.runtime.hints import DeviceProperties
    from torch.utils import _triton

    triton.backends.backends["cpu"] = triton.backends.backends["nvidia"]
    _triton.has_triton.cache_clear()
    assert _triton.has_triton()
    del triton.backends.backends["cpu"]
    triton_helpers.set_driver_to_cpu = lambda: None

    def run(tuner, *args, stream=None, benchmark_run=False, **kwargs):
        chosen = tuner.configs[0]
        args, grid = tuner._interpret_args_grid(args, chosen)
        if tuner.inductor_meta.get("grid_type") in ("FixedGrid", "PrecomputedGrid"):
            constants = tuner.triton_meta["constants"]  # a user's kernel, or a template
            fixed = (p.name for p in tuner.fn.params if p.is_constexpr)
            kwargs |= {name: constants[name] for name in fixed if name in constants}
        return tuner.fn[grid](*args, **{**kwargs, **chosen.kwargs})

    triton_heuristics.CachingAutotuner.run = run
    triton_heuristics.CachingAutotuner.precompile = lambda *_, **__: None
    config.cpu_backend = "triton"
    config.compile_threads = 1
    config.max_autotune_gemm_backends = "ATEN,TRITON"
    config.benchmark_epilogue_fusion = False
    graph.GraphLowering.is_unspec_arg = lambda *_: False  # a scalar on the CPU would go by value
    config.use_static_cuda_launcher = False
    # Let Inductor pad strides, reorder loops and split reductions as it would for an H100.
    config.disable_padding_cpu = False
    scheduler.BaseSchedulerNode.is_gpu = lambda node: node.get_device() is not None
    h100 = DeviceProperties("cpu", None, 132, 90, 9, 65536, 2048, 1024, 32)
    DeviceProperties.create = classmethod(lambda cls, device: h100)
