"""Output under control flow."""

import contextlib
import math
import warnings

import torch
from printing.effect_programs import Stats, trainable
from printing.spellings.props import Box, Double, log, one_graph, sometimes_nan


@one_graph(sometimes_nan)
def branch_with_else(x):
    if not torch.isfinite(x).all():
        count = x.isnan().sum()
        log.error("%d bad values", count)
    elif x.max() > 3 and x.min() > 0:
        warnings.warn(f"large {x.max()}", RuntimeWarning)
    else:
        print("fine")
    print("bad" if x.isnan().any() else "good")
    return x + 1


def _check(name, x):
    if x.isnan().any() or x.isinf().any():
        print(f"{name} is not finite")


@one_graph(sometimes_nan)
def branch_in_helper_and_loop(x):
    for step in range(2):
        _check(f"step {step}", x)
        x = x * 2
        if x.sum().item() > 7:
            print(step, x)
    return x + 1


@one_graph(sometimes_nan)
def branch_that_picks_a_word(x):
    verdict = "bad" if x.isnan().any() else "good"
    if not math.isfinite(x.sum()):
        print("overflow")
    print(verdict)
    return x + 1


@contextlib.contextmanager
def _section(name):
    print("enter", name)
    try:
        yield
    finally:
        print("leave", name)


@one_graph()
def in_a_context_manager(x):
    with _section("outer"):
        print(Box(x))
    return x + 1


@one_graph(trainable)
def custom_function(x):
    y = Double.apply(x)
    print(y)
    return y * y


@one_graph(trainable, since="2.13")
def hooks_and_custom_function(x):
    y = Double.apply(x)
    print(y)
    y.register_hook(print)
    y.register_hook(lambda g: log.info(f"norm {g.sum():.1f} %s", g))
    return y * y


@one_graph(lambda call: (torch.arange(8.0).view(2, 2, 2) + call,))
def nested_vmap(x):
    def cell(c):
        print(f"cell {c}", c.shape)
        return c + 1

    return torch.vmap(torch.vmap(cell), in_dims=1)(x)


@one_graph()
def functional_grad(x):
    def loss(v):
        print("v", v * 2)
        return (v * v).sum()

    return torch.func.grad(loss)(x)


@one_graph()
def checkpoint_without_gradients(x):
    def body(v):
        print("in", v)
        return v * v

    with torch.no_grad():
        return torch.utils.checkpoint.checkpoint(body, x, use_reentrant=False)


@one_graph()
def in_try_and_finally(x):
    try:
        print(f"{x.sum():.1f}", Stats(x, 1))
        log.info("%s", x)
    except ValueError:
        print("never")
    finally:
        print("always", x)
    return x + 1


@one_graph()
def format_error_caught(x):
    try:
        print(f"{x:.3f}")
    except TypeError as error:
        print("caught", error)
    try:
        text = "%d %d" % (x.sum(),)
    except TypeError:
        text = "too few"
    print(text)
    return x + 1


def _fail(x):
    print("about to fail", x)
    raise ValueError(f"bad {x.sum()}")


@one_graph()
def error_in_helper(x):
    print("start")
    return _fail(x * 2)
