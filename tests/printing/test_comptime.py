"""`comptime_print` and `debug_repr`, under a plain `torch.compile`."""

import collections
import dataclasses
import enum
import functools
import math
import re

import numpy as np
import pytest
import torch
from printing.observe import Counting

import tensortap as tt

X = "Tensor(shape=(2,), dtype=torch.float32, device=cpu, requires_grad=False)"
Point = collections.namedtuple("Point", "x y")


class Color(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Batch:
    data: torch.Tensor
    step: int


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float


class Touchy:
    def __init__(self, data):
        self.data = data

    def __repr__(self):
        raise AssertionError("the user's code ran")

    @property
    def costly(self):
        raise AssertionError("the user's code ran")

    def scale(self, x):
        return x * self.data


def scale(x, by):
    return x * by


def adder(amount):
    def add(x):
        return x + amount

    return add


def count():
    yield 1


def cycle(x):
    touchy = Touchy(None)
    touchy.data = [touchy, x]
    return touchy


linear = torch.nn.Linear(3, 2, bias=False)
WEIGHT = "Parameter(shape=(2, 3), dtype=torch.float32, device=cpu, requires_grad=True)"

KINDS = {
    "none": (lambda x: None, "None"),
    "bool": (lambda x: True, "True"),
    "int": (lambda x: 7, "7"),
    "float": (lambda x: 0.5, "0.5"),
    "complex": (lambda x: 1j, "1j"),
    "bytes": (lambda x: b"ab", "b'ab'"),
    "string": (lambda x: ["text"], "['text']"),
    "dtype": (lambda x: x.dtype, "torch.float32"),
    "device": (lambda x: x.device, "device(type='cpu')"),
    "size": (lambda x: x.shape, "torch.Size([2])"),
    "enum": (lambda x: Color.RED, "Color.RED"),
    "slice": (lambda x: slice(1, None), "slice(1, None, None)"),
    "range": (lambda x: range(0, 6, 2), "range(0, 6, 2)"),
    "tensor": (lambda x: x * 2, X),
    "parameter": (lambda x: linear.weight, WEIGHT),
    "array": (lambda x: x.numpy(), "ndarray(shape=(2,), dtype=float32)"),
    "tuple": (lambda x: (x,), f"({X},)"),
    "nested": (lambda x: {"a": [x, (1, 2)]}, f"{{'a': [{X}, (1, 2)]}}"),
    "set": (lambda x: {1}, "{1}"),
    "frozenset": (lambda x: frozenset([1]), "frozenset([1])"),
    "deque": (lambda x: collections.deque([x]), f"deque([{X}])"),
    "ordered_dict": (lambda x: collections.OrderedDict(a=1), "OrderedDict({'a': 1})"),
    "default_dict": (lambda x: collections.defaultdict(int, a=1), "defaultdict({'a': 1})"),
    "dict_keys": (lambda x: {"a": x}.keys(), "dict_keys(['a'])"),
    "named_tuple": (lambda x: Point(x, 1), f"Point(x={X}, y=1)"),
    "dataclass": (lambda x: Batch(x, 3), f"Batch(data={X}, step=3)"),
    "frozen_dataclass": (lambda x: Settings(0.1), "Settings(rate=0.1)"),
    "user_object": (lambda x: Touchy(x), f"Touchy(data={X})"),
    "module": (
        lambda x: linear,
        f"Linear(weight={WEIGHT}, bias=None, training=True, in_features=3, out_features=2)",
    ),
    "function": (lambda x: scale, "<function scale>"),
    "builtin": (lambda x: len, "<function len>"),
    "torch_function": (lambda x: torch.relu, "<function relu>"),
    "closure": (lambda x: adder(x), f"<function adder.<locals>.add closing over amount={X}>"),
    "partial": (lambda x: functools.partial(scale, by=2), "partial(<function scale>, by=2)"),
    "bound_method": (lambda x: Touchy(2).scale, "<method scale of Touchy(data=2)>"),
    "tensor_method": (lambda x: x.sum, f"<method sum of {X}>"),
    "class": (lambda x: Batch, "<class Batch>"),
    "python_module": (lambda x: math, "<module math>"),
    "generator": (lambda x: count(), "<generator count>"),
    "exception": (lambda x: ValueError("bad"), "ValueError('bad')"),
    "cycle": (cycle, f"Touchy(data=[Touchy(<cycle>), {X}])"),
    "huge": (lambda x: list(range(500)), f"[{', '.join(map(str, range(12)))}, ... 488 more]"),
}


def plain(function, **keywords):
    return torch.compile(function, **{"backend": "eager", "fullgraph": True, **keywords})


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_text_for_a_value_made_inside_passed_in_or_real(kind, capsys):
    make, expected = KINDS[kind]

    def program(x, given):
        made = make(x)
        tt.comptime_print(made, given)
        return x + 1, tt.debug_repr(made), tt.debug_repr(given)

    x = torch.ones(2)
    assert plain(program)(x, make(x))[1:] == (expected, expected)
    assert capsys.readouterr().out == f"{expected} {expected}\n"
    assert tt.debug_repr(make(x)) == expected


def test_a_symbol_comes_with_its_example_and_origin(capsys):
    def program(batch):
        tt.comptime_print(batch)  # before the compiler has read it
        doubled = torch.cat([batch.data, batch.data])
        tt.comptime_print("rows", doubled.shape[0])
        return doubled

    data = torch.ones(5, 2)
    torch._dynamo.mark_dynamic(data, 0)
    plain(program)(Batch(data, 1))
    first, second = capsys.readouterr().out.splitlines()
    where = r" where \1 = 5 in this call \(from batch.data.size\(\)\[0\]\)"
    assert re.fullmatch(r"Batch\(data=Tensor\(shape=\((s\d+), 2\).*step=1\)" + where, first)
    assert re.fullmatch(r"rows 2\*(s\d+)" + where, second)


def test_no_compiler_class_name_in_unusual_values(capsys):
    def program(x, number):
        rows = x.shape[0]
        tt.comptime_print(f"{rows}", number + 1, [f"{x}"], zip([1], [2], strict=True), iter([1]))
        tt.comptime_print(torch.no_grad(), x.max(0), [].append, "".join, torch.ops.aten.add)
        tt.comptime_print(x.untyped_storage(), lambda: rows, map(abs, [1]), np.sin)
        return x + 1

    plain(program, dynamic=True)(torch.ones(3, 2), 4)
    text = capsys.readouterr().out
    assert len(text.splitlines()) == 3
    assert not re.search("Variable|Tracker|Lazy|Fake|Sym", text), text
    assert "does not know" not in text or torch.__version__ < "2.12"


def test_a_size_that_depends_on_data():
    def program(x):
        return x + 1, tt.debug_repr(x.nonzero().shape[0])

    assert re.fullmatch(
        r"(u\d+) where \1 depends on a tensor's values", plain(program)(torch.ones(2))[1]
    )


def test_comptime_print_adds_no_guard_and_prints_once(capsys):
    label = ["u"] * (torch.__version__ < "2.12")  # which guards the first argument of any call

    def program(x, unused):
        tt.comptime_print(*label, unused, [unused])
        return x + 1

    backend = Counting()
    compiled = plain(program, backend=backend)
    for unused in (1, 2, "three", torch.ones(3), Batch(torch.ones(4), 5), [1, 2]):
        compiled(torch.ones(2), unused)
    assert (len(backend.graphs), capsys.readouterr().out) == (1, " ".join([*label, "1 [1]\n"]))


def test_debug_repr_is_never_stale():
    def program(x, value):
        return x + 1, tt.debug_repr(value)

    compiled = plain(program, dynamic=False)
    x = torch.ones(2)
    for value in (Batch(x, 1), Batch(x, 2), Batch(x.long(), 2), {"a": 1}, {"b": 1}, len, abs):
        assert compiled(x, value)[1] == tt.debug_repr(value)


def test_changes_made_while_tracing_are_shown(capsys):
    def program(x, batch, holder):
        batch.step = 9
        tt.comptime_print(holder)
        return x + 1

    batch = Batch(torch.ones(2), 1)
    plain(program)(torch.ones(2), batch, Touchy([batch]))
    assert capsys.readouterr().out == f"Touchy(data=[Batch(data={X}, step=9)])\n"


def test_once_although_a_graph_break_traces_twice(capsys):
    def inner(x):
        tt.comptime_print("inner")
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    def program(x):
        tt.comptime_print("outer")
        return inner(x + 1)

    compiled = plain(program, fullgraph=False)
    compiled(torch.ones(2))
    compiled(torch.ones(2))
    assert capsys.readouterr().out == "outer\ninner\n"


def test_printed_even_if_compiling_then_fails(capsys):
    def program(x):
        tt.comptime_print(x)
        return x @ torch.ones(3, 3)

    with pytest.raises(RuntimeError):
        plain(program)(torch.ones(2))
    assert capsys.readouterr().out == f"{X}\n"


def test_under_our_compile_with_deferred_text(capsys):
    def program(x):
        tt.comptime_print(f"{x}", x.sum().item())
        return x + 1

    tt.compile(program, backend="eager", fullgraph=True)(torch.ones(2))
    assert capsys.readouterr().out == (
        "<str known only at run time> <float known only at run time>\n"
    )


def test_huge_values_are_cut_short(capsys):
    wide = ["x" * 10_000, 10**5000, np.zeros(10**6)]
    for _ in range(50):
        wide = [wide] * 50
    tt.comptime_print("real:", ["x" * 10_000, 10**5000], wide)
    text = capsys.readouterr().out
    assert text.startswith("real: ['xxx")
    assert "(10000 long), <int of 16610 bits>]" in text
    assert len(text) < 2000
