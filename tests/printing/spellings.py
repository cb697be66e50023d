"""More ways to write output. Those in ONE_GRAPH need no graph break; the rest may take one."""

# Each spelling is a case of its own.
# ruff: noqa: B028, F507, UP031

import collections
import contextlib
import dataclasses
import enum
import functools
import io
import json
import logging
import math
import pathlib
import pprint
import sys
import textwrap
import warnings

import numpy as np
import torch
from printing.effect_programs import Stats, growing, trainable, vector

ONE_GRAPH, MAY_BREAK = [], []
log = logging.getLogger("effects")
adapter = logging.LoggerAdapter(log, {"job": 7})
say = log.info
shout = functools.partial(print, "!", file=None, flush=True)
Point = collections.namedtuple("Point", "x y")
linear = torch.nn.Linear(4, 2)
torch.nn.init.constant_(linear.weight, 0.5)
torch.nn.init.zeros_(linear.bias)


def one_graph(make_inputs=vector, into=ONE_GRAPH):
    def register(function):
        into.append((function, make_inputs, function))
        return function

    return register


may_break = functools.partial(one_graph, into=MAY_BREAK)


def sometimes_nan(call):
    return (torch.tensor([1.0, math.nan if call == 1 else 2.0 + call]),)


def with_extras(*makers):
    return lambda call: (*vector(call), *(make(call) for make in makers))


class Mode(enum.Enum):
    FAST = 1


class Box:
    def __init__(self, value, name="box"):
        self.value, self.name = value, name

    def __repr__(self):
        return f"Box({self.name}, {self.value}, total={self.value.sum():.1f})"


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __str__(self):
        return "slotted " + repr(self.value)

    def __format__(self, spec):
        return f"<{self.value.max():{spec}}>"


class Broken:
    def __repr__(self):
        raise KeyError("no text")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: torch.Tensor
    mode: Mode = Mode.FAST


class Prefixed(logging.LoggerAdapter):
    def process(self, message, kwargs):
        return f"[{self.extra['job']}] {message}", kwargs


prefixed = Prefixed(log, {"job": 8})


class Notebook:
    def __init__(self):
        self.pages = []

    def write(self, text):
        self.pages.append(text)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        print("forward", x * 2)
        context.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(context, gradient):
        print(f"backward {gradient} {context.saved_tensors[0]}")
        return gradient * 2


# Building text


@one_graph()
def constants_only(x):
    print()
    print("{braces}", 1, None, 2.5, Mode.FAST, torch.float32, x.shape, x.device, int, range(3))
    return x + 1


@one_graph()
def conversions_and_specs(x):
    width = 9
    print(f"{x!r} {x!s:>30} {x!a} {x.sum():{width}.{2}f} {{literal}} {x.sum()} {x.argmax():03d}")
    return x + 1


@one_graph()
def format_calls(x):
    print("{0} {top:.1f} {0.shape} {1[k]}".format(x, {"k": x + 1}, top=x.max()))
    print(format(x.sum(), "e"), repr(x), ascii(x), str.format("{}", x))
    print(
        "{a}".format_map({"a": x}), "%(a)s %(n)d" % {"a": x, "n": x.sum()}, "%s %5.1f" % (x, x[1])
    )
    return x + 1


@one_graph()
def joins(x):
    print(", ".join(str(v) for v in (x, x * 2)), "|".join([f"{x.min()}", "end"]))
    print(" ".join(map(str, x.tolist())), " ".join(map("{:.2f}".format, x.tolist())))
    print("; ".join(f"{i}={v:.1f}" for i, v in enumerate(x.tolist())))
    return x + 1


@one_graph()
def string_methods(x):
    text = f"max {x.max()}"
    print(text.upper().center(20, "*"), text[:3], text * 2, len(text), text.split(), "=" * 5 + text)
    print(textwrap.indent(str(x), "> "), text.replace("max", "top"))
    return x + 1


@one_graph()
def text_grown_in_a_loop(x):
    text = "values:"
    for step in range(3):
        x.add_(1)
        text += f" {step}:{x.sum()}"
    print(text)
    return x + 1


@one_graph()
def numbers_from_tensors(x):
    loss = x.mean().item()
    print(loss, round(loss * 100, 1), -loss, math.exp(loss), max(loss, 2.0), loss > 2)
    print(float(x.sum()), int(x.sum()), bool(x.all()), x.long().tolist()[1:3], x.any().item())
    print([round(v / 3, 2) for v in x.tolist()], json.dumps({"loss": loss}), x.view(2, 2).tolist())
    return x + 1


@one_graph()
def number_both_printed_and_used(x):
    total = x.sum().long().item()
    print("total", total, f"{total:03d}")
    return x * total


@one_graph()
def other_dtypes(x):
    print(x.half(), x.bfloat16(), x.long(), x > 1, x.double(), x[:0], x.view(2, 2).t(), x[::2])
    return x + 1


@one_graph()
def summarised(x):
    print(x.repeat(500, 3))
    return x + 1


@one_graph()
def numpy_values(x):
    array = (x * 2).numpy()
    print(array, repr(array), f"{array.sum():.1f}", np.sqrt(array * array), [array.max()])
    print(x.detach().cpu().numpy().tolist(), np.array2string(array, precision=1))
    return x + 1


@one_graph(growing)
def symbolic_sizes(x):
    rows = x.shape[0]
    print(rows, x.size(), tuple(x.shape), f"{rows:03d} {rows / 2}", rows > 3, "%d" % x.numel())
    print("n=" + str(rows), list(x.shape), len(x), f"{rows}".rjust(4))
    return x + 1


@one_graph()
def more_containers(x):
    table = collections.OrderedDict(a=x, b=[x.sum()])
    print(Point(x, 2), table, table.keys(), {1, 2}, collections.deque([x], maxlen=3), x.max(0))
    print(collections.defaultdict(list, k=x), *[x[0], x[1]], sep="\n")
    return x + 1


@one_graph()
def list_changed_later(x):
    values = [x]
    before = f"{values}"
    values.append(x * 2)
    print(before, values)
    values.clear()
    return x + 1


@one_graph()
def user_objects(x):
    box = Box(x * 2)
    print(box, [box], f"{box}", str(box).upper(), Frozen(x))
    box.value, box.name = x * 3, "changed"
    print(box, Slotted(x), f"{Slotted(x):.2f}")
    return x + 1


@one_graph(with_extras(lambda call: Box(torch.ones(2) * call, f"box{call}")))
def object_passed_in(x, box):
    print(box)
    box.value.add_(1)
    print(box)
    box.name = "renamed"
    print(f"{box}")
    return x + 1


@one_graph(with_extras(lambda call: Stats(torch.ones(2) * call, call), lambda call: [call, "a"]))
def containers_passed_in(x, stats, items):
    print(stats, items)
    items.append(x)
    print(items)
    return x + 1


@one_graph(with_extras(lambda call: pathlib.Path(f"run{call}"), lambda call: f"epoch {call}"))
def opaque_values_passed_in(x, path, label):
    print(path, label, f"{label}: {path}", label + "!")
    return x + 1


@one_graph()
def modules_and_parameters(x):
    y = linear(x)
    print(linear, linear.weight, y, y.relu(), y.detach(), f"{y.sum()}")
    with torch.no_grad():
        print(y * 2, y)
    return y.detach()


class Totals(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.nn.Buffer(torch.zeros(()))

    def extra_repr(self):
        return f"total={self.total}"

    def forward(self, x):
        self.total.add_(x.sum())
        print(self, self.total, self.total.item())
        self.total.zero_()
        return x + 1


totals = Totals()


@one_graph()
def module_that_shows_a_buffer(x):
    return totals(x)


@one_graph(lambda call: (trainable(call)[0] * 2 if call else trainable(call)[0] + 1,))
def input_with_history(x):
    print(x)
    return x + 1


@one_graph(trainable)
def operators_that_the_compiler_decomposes(x):
    image = (x * 2).view(1, 1, 2, 2)
    print(torch.nn.functional.dropout(image, training=False))
    print(torch.nn.functional.interpolate(image, scale_factor=2), x.sum().__format__(".1f"))
    return x + 1


@one_graph(with_extras(lambda call: Stats(torch.ones(1), call)))
def attributes_as_a_dictionary(x, stats):
    stats.step = "assigned"
    print(vars(stats), stats.__dict__)
    return x + 1


@one_graph()
def print_options(x):
    torch.set_printoptions(precision=1)
    print(x / 4, f"{x / 8}")
    torch.set_printoptions(profile="default")
    print(x / 4)
    return x + 1


# Where it goes


@one_graph()
def stream_methods(x):
    sys.stdout.write(f"out {x}\n")
    sys.stderr.write("err " + str(x))
    sys.stdout.writelines(f"{v}\n" for v in (x, 2))
    sys.stdout.flush()
    print(sys.stdout.write("abc"), file=sys.stdout)
    return x + 1


@one_graph()
def pretty(x):
    pprint.pprint({"b": x, "a": [x * 2] * 3}, width=40)
    pprint.pp([x], stream=sys.stderr)
    print(pprint.pformat({"x": x}))
    return x + 1


@one_graph()
def aliases(x):
    show = print
    show(x)
    shout(x)
    say("bound %s", x)
    getattr(log, "warn" + "ing")("by name %s", x)
    functools.partial(print, end="?\n")(x)
    return x + 1


@one_graph(
    with_extras(
        lambda call: (logging.info, logging.error, print)[call],
        lambda call: (log.info, log.error, adapter.error)[call],
        lambda call: (str, repr, pprint.pformat)[call],
    )
)
def output_functions_passed_in(x, function, method, to_text):
    function("function")
    method("method")
    print(to_text("text"))
    return x + 1


@one_graph()
def logger_methods(x):
    log.warning(f"f-string {x}")
    log.log(logging.ERROR, "level %d", x.sum())
    log.critical("%(x)s", {"x": x}, extra={"step": 1})
    log.exception("nothing is being handled")
    logging.debug("disabled %s", x)
    logging.getLogger("effects.child").info("%r", Box(x))
    log.getChild("other").info(x)
    return x + 1


@one_graph()
def logger_questions(x):
    if log.isEnabledFor(logging.DEBUG):
        log.debug("level %d, %s", log.getEffectiveLevel(), x)
    if logging.getLogger().isEnabledFor(logging.DEBUG):
        x = x * 100
    return x + 1


@one_graph()
def adapters(x):
    adapter.info("plain %s", x)
    prefixed.warning("own %s", x)
    if prefixed.isEnabledFor(logging.INFO):
        prefixed.info(f"{x.sum()}")
    return x + 1


def _deprecated(x):
    warnings.warn(f"old {x}", RuntimeWarning, stacklevel=2)
    log.info("for my caller", stacklevel=2)


@one_graph()
def warning_forms(x):
    _deprecated(x)
    warnings.warn(RuntimeWarning(f"instance {x.sum()}"))
    warnings.warn("for the caller", category=RuntimeWarning, stacklevel=2)
    return x + 1


@one_graph(with_extras(lambda call: Notebook()))
def file_is_a_user_object(x, notebook):
    print("a", x, file=notebook)
    return len(notebook.pages), notebook.pages


# Control flow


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


# Text that is not only printed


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
