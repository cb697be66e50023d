"""`tt.compile` stands in for `torch.compile`, and leaves it alone."""

import copy
import gc
import io
import os
import subprocess
import sys
import textwrap
import weakref

import pytest
import torch
from printing.effect_programs import Block, print_tensor, trainable, vector
from printing.observe import Counting, behaviour, captured

import tensortap as tt
from tensortap._torch import compat


def run_script(path, source, **environment):
    path.write_text(textwrap.dedent(source))
    environment = {**os.environ, **environment}
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_as_a_decorator_with_and_without_keywords(capsys):
    @tt.compile(fullgraph=True, backend="eager", dynamic=True)
    def double(x):
        print(x.shape[0], x * 2)
        return x * 2

    assert double(torch.ones(2)).tolist() == [2, 2]
    assert capsys.readouterr().out == "2 tensor([2., 2.])\n"
    assert tt.compile(print_tensor).__name__ == "print_tensor"


def test_a_module_stays_a_module_and_can_be_copied():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Block())
    compiled = copy.deepcopy(tt.compile(model, backend="eager", fullgraph=True, fallback=True))
    assert len(list(compiled.parameters())) == 2
    assert behaviour(compiled, vector) == behaviour(model, vector)


def test_keywords_reach_the_backend():
    seen = []

    def backend(graph, inputs, **keywords):
        seen.append(keywords)
        return graph

    tt.compile(print_tensor, backend=backend, options={"level": 3})(torch.ones(1))
    tt.compile(print_tensor, backend=backend, mode="fast")(torch.ones(1))
    tt.compile(print_tensor, backend=backend, disable=True)(torch.ones(1))
    assert seen == [{"options": {"level": 3}}, {"mode": "fast"}]


def test_bad_arguments_are_rejected_at_once():
    with pytest.raises(tt.Error, match="a function or a module, but got str"):
        tt.compile("inductor")
    with pytest.raises(RuntimeError, match="no_such_option"):
        tt.compile(print_tensor, options={"no_such_option": 1})


def test_a_missing_private_api_names_the_versions():
    with pytest.raises(tt.Error, match=r"2\.13, 2\.14, 2\.15") as raised:
        compat.find("_dynamo.symbolic_convert:InstructionTranslatorBase no_such_method")
    assert torch.__version__ in str(raised.value)


def test_plain_compile_is_not_affected():
    tt.compile(print_tensor, backend="eager", fullgraph=True)(torch.ones(1))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="print"):
        torch.compile(print_tensor, backend="eager", fullgraph=True)(torch.ones(1))


def test_after_a_plain_compile_has_given_up_on_the_function():
    def looping(x):
        for _ in range(2):
            x = x * 2
            print(x)
        return x

    torch.compile(looping, backend="eager")(torch.ones(4))
    backend = Counting()
    compiled = tt.compile(looping, backend=backend, fullgraph=True)
    assert behaviour(compiled, vector) == behaviour(looping, vector)
    assert len(backend.graphs) == 1


def test_values_that_are_only_printed_cause_no_recompile():
    def report(x, step, rate, label, file):
        print(f"{label} step {step:03d}", rate, x.shape[0], file=file)
        return x + 1

    backend = Counting()
    compiled = tt.compile(report, backend=backend, fullgraph=True, dynamic=True)
    for step in range(12):
        file = io.StringIO()
        compiled(torch.ones(step + 2), step, step / 4, f"run{step}", file)
        assert file.getvalue() == f"run{step} step {step:03d} {step / 4} {step + 2}\n"
    assert len(backend.graphs) == 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="output in a hook breaks the graph")
def test_printed_objects_are_not_kept_alive():
    class Label:
        pass

    def report(x, label):
        y = x * 2
        y.register_hook(lambda gradient: print(label))
        return y * y

    label = Label()
    alive, text = weakref.ref(label), f"{label}\n"
    result = tt.compile(report, backend="aot_eager", fullgraph=True)(*trainable(0), label)
    del label
    with captured() as events:
        result.sum().backward()
    assert events == [("out", text)]
    del result
    gc.collect()
    assert alive() is None


def test_a_call_that_fails_does_not_spoil_the_next(capsys):
    def project(x):
        print(x.shape)
        return x @ torch.ones(3, 3)

    backend = Counting()
    compiled = tt.compile(project, backend=backend, fullgraph=True, dynamic=False)
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|size mismatch"):
        compiled(torch.ones(4))
    assert compiled(torch.ones(3)).tolist() == [3, 3, 3]
    assert capsys.readouterr().out == "torch.Size([4])\ntorch.Size([3])\n"
    assert "matmul" in backend.graphs[-1].code


@pytest.mark.slow
def test_the_registered_backend_keeps_the_order_on_inductor():
    def program(x):
        print("late", (x * 2).sum() * x)
        print("ready")
        print("early", x)
        return x + 1

    compiled = torch.compile(program, backend="tensortap", fullgraph=True)
    assert behaviour(compiled, vector) == behaviour(program, vector)


@pytest.mark.slow
def test_output_precedes_a_kernel_that_fails(capsys):
    def gather(x, index):
        print("index", index * 1, (x @ x).sum())
        return x[index].sum()

    with pytest.raises(RuntimeError, match="out of bounds"):
        tt.compile(gather, fullgraph=True)(torch.ones(2, 2), torch.tensor([5]))
    assert capsys.readouterr().out == "index tensor([5]) tensor(8.)\n"


@pytest.mark.slow
@pytest.mark.long
def test_warm_caches_print_the_text_of_the_running_program(tmp_path):
    script = """
        import torch

        @torch.compile(backend="tensortap", fullgraph=True)
        def f(x):
            x = x * 2
            {prints}
            return x / 2

        f(torch.ones(2))
        f(torch.zeros(2))
    """

    def run(prints):
        cache = str(tmp_path / "cache")
        source = script.format(prints=prints)
        return run_script(tmp_path / "script.py", source, TORCHINDUCTOR_CACHE_DIR=cache)

    assert run("print('a', x)") == "a tensor([2., 2.])\na tensor([0., 0.])\n"
    assert run("print('a', x)") == "a tensor([2., 2.])\na tensor([0., 0.])\n"
    assert run("print([x], 'b')") == "[tensor([2., 2.])] b\n[tensor([0., 0.])] b\n"


@pytest.mark.slow
def test_comptime_print_can_be_first_touched_by_the_compiler(tmp_path):
    script = """
        import sys
        import tensortap as tt
        assert "torch" not in sys.modules
        import torch

        @torch.compile(backend="eager", fullgraph=True)
        def f(x):
            tt.comptime_print("x:", x)
            return x + 1, tt.debug_repr([1])

        assert f(torch.ones(2))[1] == f(torch.ones(2))[1] == "[1]"
    """
    assert run_script(tmp_path / "script.py", script) == (
        "x: Tensor(shape=(2,), dtype=torch.float32, device=cpu, requires_grad=False)\n"
    )


@pytest.mark.slow
def test_distilgpt2_with_a_printing_hook_on_every_block():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()

    def hook_for(index):
        def hook(module, inputs, output):
            hidden = output[0] if isinstance(output, tuple) else output
            print(f"{type(module).__name__} {index}: {tuple(hidden.shape)} {hidden.std():.2f}")

        return hook

    for index, block in enumerate(model.transformer.h):
        block.register_forward_hook(hook_for(index))

    def lines(function, first_token):
        with captured() as events, torch.no_grad():
            function(torch.arange(8).view(1, 8) + first_token, use_cache=False)
        return "".join(text for stream, text in events if stream == "out").splitlines()

    backend = Counting("inductor")
    compiled = tt.compile(model, backend=backend, fullgraph=True)
    for first_token in (100, 2000):
        assert len(lines(model, first_token)) == 6
        assert lines(compiled, first_token) == lines(model, first_token)
    assert len(backend.graphs) == 1
