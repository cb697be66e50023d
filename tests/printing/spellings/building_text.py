"""Building text."""

import collections
import json
import math
import pathlib
import textwrap

import numpy as np
import torch
from printing.effect_programs import Stats, growing, trainable
from printing.spellings.props import (
    Box,
    Frozen,
    Mode,
    Point,
    Slotted,
    linear,
    one_graph,
    with_extras,
)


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


@one_graph(since="2.13")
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


@one_graph(since="2.13")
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


@one_graph(with_extras(lambda call: Stats(torch.ones(1), call)), since="2.12")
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
