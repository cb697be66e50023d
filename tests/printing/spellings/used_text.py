"""Text that is not only printed."""

import contextlib
import io
import logging
import warnings

import torch
from printing.effect_programs import Stats, growing
from printing.spellings.props import (
    Box,
    Broken,
    Mode,
    log,
    may_break,
    one_graph,
    sometimes_nan,
    with_extras,
)


@one_graph(lambda call: (torch.ones(3 + call),))
def size_as_key(x):
    name = f"n{x.shape[0]}"
    print(name)
    return x * {"n3": 3, "n4": 4}.get(name, 100) + (name == "n5") + len(name)


@one_graph(with_extras(lambda call: Mode.FAST, lambda call: "ab"[call % 2]))
def input_as_key(x, mode, letter):
    return x * {"Mode.FAST": 2}[f"{mode}"] * {"ka": 3, "kb": 5}["k" + letter]


@one_graph(with_extras(lambda call: (Box, Stats, int)[call], lambda call: torch.float16))
def class_as_key(x, kind, dtype):
    print(kind, dtype, f"{kind}")
    return x * {str(Box): 2, "<class 'int'>": 3}.get(f"{kind}", 5) * len(str(dtype))


@one_graph(with_extras(lambda call: Stats(torch.ones(1), call)))
def text_returned_and_stored(x, holder):
    holder.step = f"was {x}"
    texts = {"sum": "%s" % x.sum(), "item": x.max().item()}
    x.mul_(2)
    return f"now {x}", texts, holder, isinstance(holder.step, str), holder.step is None


@one_graph()
def passing_assert_with_message(x):
    assert x.dim() == 1, f"bad {x}"
    print(x)
    return x + 1


@one_graph(growing)
def marked_size_returned(x):
    return x + 1, f"{x.shape} {x.shape[0]}"


@may_break(growing)
def marked_size_as_key(x):
    return x * {"n3": 3, "n4": 4}.get(f"n{x.shape[0]}", 100)


@may_break()
def values_as_key(x):
    name = f"{x.sum():.0f}"
    print(name)
    return x * {"6": 2, "10": 3}.get(name, 100)


@may_break()
def values_compared(x):
    text = str(x.sum())
    scale = 2 if text == "tensor(10.)" else 3
    return x * scale * ("6" in text) + (text in ["tensor(14.)"]) + len(text) + (text in {"a"})


@may_break()
def values_stored_as_key(x):
    return {f"{x.sum()}": 1}, sorted([f"{x[3]}", f"{x[0]}"]), {f"{x[0]}", f"{x.min()}"}


@may_break()
def values_parsed(x):
    text = f"{x.sum():.1f}"
    if text.startswith("1"):
        x = x + 100
    return x * float(text) + sum(1 for _ in text)


@may_break()
def item_computed_with(x):
    mean, values = x.mean().item(), x.tolist()
    print(mean, values)
    values.append(1.0)
    return x * mean + torch.tensor(values).sum() + [10, 20, 30][int(x[0])]


@may_break()
def failing_assert_with_message(x):
    print("checking")
    assert x.sum() < 8, f"too large: {x}"
    return x + 1


@may_break()
def format_error_uncaught(x):
    print("before")
    print(f"{x:.3f}")
    return x + 1


@may_break(sometimes_nan)
def error_that_depends_on_values(x):
    try:
        print("%d" % x.sum())
    except ValueError:
        print("not a number")
    return x + 1


@may_break()
def repr_that_raises(x):
    try:
        print(Broken(), x)
    except KeyError:
        print("caught")
    with contextlib.suppress(KeyError):
        print(f"{Broken()}")
    return x + 1


@may_break()
def exception_logged(x):
    try:
        raise ValueError("inner")
    except ValueError:
        log.exception("failed on %s", x)
    return x + 1


@may_break()
def warning_filtered_inside(x):
    with warnings.catch_warnings(action="ignore"):
        warnings.warn("hidden", RuntimeWarning)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            warnings.warn("raised", RuntimeWarning)
        except RuntimeWarning:
            print("caught")
    return x + 1


@may_break(with_extras(lambda call: io.StringIO()))
def redirected_inside(x, buffer):
    with contextlib.redirect_stdout(buffer):
        print("hidden", x)
    print("shown", x)
    return buffer.getvalue()


@may_break()
def level_changed_inside(x):
    log.setLevel(logging.ERROR)
    log.info("hidden")
    log.setLevel(logging.DEBUG)
    log.info("shown %s", x)
    return x + 1


@may_break(sometimes_nan)
def branch_that_also_assigns(x):
    seen = []
    if x.isnan().any():
        print("fixing")
        x = x.nan_to_num()
    if x.sum() > 3:
        print("large")
        seen.append(1)
    if x.sum() > 2:
        print("doubling")
        x.mul_(2)
    return x + len(seen)


@may_break(with_extras(lambda call: torch.tensor([9 if call == 1 else 1])))
def branch_that_protects_an_index(x, index):
    if (index < 4).all():
        print(x[index])
    return x + 1


@may_break(sometimes_nan)
def picked_word_used_as_key(x):
    verdict = "bad" if x.isnan().any() else "good"
    return x * {"bad": 2, "good": 3}[verdict]


@may_break()
def print_options_changed_under_a_text(x):
    text = f"{x / 4}"
    torch.set_printoptions(precision=1)
    print(text)
    torch.set_printoptions(profile="default")
    return x + 1


@may_break()
def around_a_graph_break(x):
    text = f"before {x}"
    print("one", x)
    x.add_(1)
    torch._dynamo.graph_break()
    log.info("two %s %s", text, x)
    return x + 1


@may_break()
def values_that_cannot_be_rebuilt(x):
    items = [x]
    items.append(items)
    print("first")
    print(items, x.to_sparse())
    print("last")
    return x + 1
