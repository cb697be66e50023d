"""Checking the compiled calls of a running program, in this process."""

import contextlib
import gc
import importlib.util
import logging
import weakref

import pytest
import torch
from compilers.dynamo.faults import planted
from torch import nn
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from watch.support import checking, line_of, marked

pytestmark = pytest.mark.usefixtures("without_compiled_code")


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.seen = nn.Linear(8, 8), nn.BatchNorm1d(8), []

    def forward(self, x):
        self.seen.append(len(x))
        wave = torch.sin(self.norm(self.mix(x)))  # culprit
        return nn.functional.dropout(wave, 0.25, self.training)


def train(backend, steps=3):
    torch.manual_seed(0)
    model, before = Noisy(), nn.Linear(8, 8)
    compiled = torch.compile(model, backend=backend)
    optimizer = torch.optim.Adam([*model.parameters(), *before.parameters()])
    for _ in range(steps):
        compiled(before(torch.randn(6, 8))).square().mean().backward()
        optimizer.step()
    return model.seen, [*model.state_dict().values(), before.weight.grad, torch.get_rng_state()]


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_training_goes_as_it_does_alone(backend):
    with checking() as checker:
        seen, state = train(backend)
    report = checker.report()
    assert (report.verdict in ("match", "benign"), report.calls) == (True, 3), report
    torch._dynamo.reset()
    seen_alone, state_alone = train(backend)
    assert seen == seen_alone and all(map(torch.equal, state, state_alone))


def test_a_fault_in_the_backward_pass_is_located():
    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with uncached, planted("autograd", "cos", phase="backward"), checking(budget=0) as checker:
        train("inductor", steps=1)
    report = checker.report()
    assert report.verdict == "fault" and report.culprit.phase == "backward", str(report)
    assert line_of(report) == marked(Noisy, "culprit")


CAN_COMPILE_UNGUARDED_AGAIN = torch.__version__ >= "2.12"


def test_a_missed_guard_is_a_fault_that_needs_the_earlier_call():
    settings = {"gain": 2.0}

    def scale(x):
        shifted = x + 1
        return shifted * settings["gain"]  # culprit

    unguarded = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(scale, options=unguarded)
    with checking() as checker:
        compiled(torch.ones(4))
        settings["gain"] = 3.0
        compiled(torch.ones(4))
    report = checker.report()
    assert report.verdict == "fault" and report.culprit.call == 1, str(report)
    if CAN_COMPILE_UNGUARDED_AGAIN:
        assert line_of(report) == marked(scale, "culprit")
    assert ("needs the earlier calls" if CAN_COMPILE_UNGUARDED_AGAIN else "not narrowed") in str(
        report
    )


@pytest.mark.skipif(not CAN_COMPILE_UNGUARDED_AGAIN, reason="torch reuses the unguarded code")
def test_a_missed_guard_on_a_variable_of_a_class_is_located():
    def scale(x):
        return x * Noisy.gain  # culprit

    unguarded = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(scale, options=unguarded)
    with checking(budget=0) as checker:
        for Noisy.gain in (2.0, 3.0):
            compiled(torch.ones(4))
    assert line_of(checker.report()) == marked(scale, "culprit"), str(checker.report())


def test_a_graph_with_library_kernels_is_held_to_its_unobserved_form():
    with checking() as checker:
        torch.compile(nn.Linear(8, 8))(torch.randn(4, 8)).sum().backward()
    assert (checker.report().undisturbed, checker.report().unchecked) == (True, ())


def test_a_function_behind_a_decorator_of_pytorchs_is_judged():
    with checking() as checker:
        torch.compile(torch.no_grad()(lambda x: x + 1), backend="eager")(torch.ones(2))
    assert (checker.report().verdict, checker.report().calls) == ("match", 1)


def test_a_stale_entry_in_the_cache_is_a_fault(tmp_path):
    def wave(x):
        return torch.sin(x) * 0.7654

    with fresh_cache(dir=tmp_path), torch.no_grad():
        with planted("autograd", "sin"):
            torch.compile(wave)(torch.ones(4))
        torch._dynamo.reset()
        with checking(budget=0) as checker:
            torch.compile(wave)(torch.ones(4))
    report = checker.report()
    assert (report.verdict, report.undisturbed) == ("fault", False) and "stale" in str(report)


def test_a_back_end_that_is_wrong_is_a_fault_and_one_that_flips_a_tie_is_not():
    def nudging(graph, _):
        return lambda x: graph(x * torch.tensor([1, 1 + 3e-7]))

    def adding(graph, _):
        return lambda x: [y + 2 for y in graph(x)]

    for backend, verdict in [(nudging, "benign"), (adding, "fault")]:
        with checking(budget=0) as checker:
            torch.compile(lambda x: x.exp().argmax(), backend=backend)(torch.ones(2) * 0.7)
        assert checker.report().verdict == verdict, str(checker.report())


def test_a_subclass_reaches_the_reference_as_it_is():
    class Halved(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result / 2 if func is torch.sin else result

    plain = torch.compile(lambda x: torch.sin(x).as_subclass(torch.Tensor), backend="eager")
    with checking() as checker:
        result = plain(torch.ones(2).as_subclass(Halved))
    is_right = torch.equal(result, torch.ones(2).sin() / 2)  # torch 2.11 halves it twice
    assert checker.report().verdict == ("match" if is_right else "fault")
    assert checker.report().unchecked == ()


def test_a_call_in_inference_mode_that_changes_its_buffers_is_cleared():
    model = Noisy()
    with checking() as checker, torch.inference_mode():
        torch.compile(model, backend="aot_eager")(torch.randn(6, 8).T.contiguous().T)
    report = checker.report()
    assert (report.verdict, report.unchecked) == ("match", ()), str(report)
    assert model.norm.num_batches_tracked == 1


def test_a_call_that_is_interrupted_is_not_cleared():
    def hanging(graph, _):
        def run(x):
            raise KeyboardInterrupt

        return run

    with checking() as checker, pytest.raises(KeyboardInterrupt):
        torch.compile(lambda x: x + 1, backend=hanging)(torch.ones(2))
    assert checker.report().verdict == "inconclusive" and "may hang" in str(checker.report())


def test_a_wrong_call_in_a_forked_worker_is_a_fault():
    wrong = torch.compile(lambda x: x.sin(), backend=lambda graph, _: lambda x: [x + 1])
    with checking() as checker:
        list(DataLoader(torch.ones(2, 3), num_workers=1, collate_fn=lambda rows: wrong(rows[0])))
    report = checker.report()
    assert report.verdict == "fault" and "that the script forked" in str(report), str(report)


def test_what_the_model_prints_or_logs_comes_out_once(capsys, caplog):
    def talk(x):
        print("printed")
        logging.getLogger("model").warning("logged")
        return x * 2

    with checking() as checker:
        torch.compile(talk, backend="eager")(torch.ones(2))
    assert checker.report().verdict == "match"
    assert capsys.readouterr().out == "printed\n" and caplog.messages.count("logged") == 1


def test_a_call_that_raises_in_eager_too_is_the_programs_own_business():
    compiled = torch.compile(lambda x: x.view(3) + 1, backend="eager")
    with checking() as checker:
        with pytest.raises(RuntimeError, match="invalid"):
            compiled(torch.ones(4))
        compiled(torch.ones(3))
    assert (checker.report().verdict, checker.calls) == ("match", 1)


def test_a_call_that_cannot_be_judged_is_not_cleared():
    compiled = torch.compile(lambda x: x.sin(), backend="eager")
    with checking() as checker:
        compiled(torch.ones(3))
        with contextlib.suppress(RuntimeError):
            torch.vmap(compiled)(torch.ones(2, 3))
    report = checker.report()
    assert report.verdict == "inconclusive" and "transform of torch.func" in str(report), report


def test_layers_under_a_checkpoint_are_judged_once_each():
    layers = [torch.compile(nn.Linear(4, 4), backend="aot_eager") for _ in range(2)]
    x = torch.ones(2, 4, requires_grad=True)
    with checking() as checker:
        checkpoint(lambda x: layers[1](layers[0](x)), x, use_reentrant=False).sum().backward()
    assert (checker.report().verdict, checker.calls) == ("match", 2), str(checker.report())
    assert x.grad is not None


def test_memory_stays_flat():
    def tensors_alive():
        gc.collect()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    compiled, counts = torch.compile(nn.Linear(4, 4), backend="aot_eager"), []
    with checking():
        for _ in range(2):
            for _ in range(10):
                compiled(x := torch.randn(2, 4)).sum().backward()
            counts.append(tensors_alive())
        given = weakref.ref(x)
        del x
        assert counts[0] >= counts[1] and given() is None


@pytest.mark.parametrize(("fullgraph", "expected"), [(True, "match"), (False, "inconclusive")])
def test_a_call_without_a_graph_is_cleared_only_if_it_was_captured(fullgraph, expected):
    renamed = torch.compile(lambda x: {"new": x["old"]}, backend="eager", fullgraph=fullgraph)
    with checking() as checker:
        renamed({"old": torch.ones(3)})
    assert checker.report().verdict == expected, str(checker.report())


def test_a_call_that_looks_for_a_module_is_held_to_its_python():
    def double(x):
        if not torch.compiler.is_compiling():
            importlib.util.find_spec("an_optional_dependency")
        return x * 2

    with checking() as checker:
        torch.compile(double, backend="eager")(torch.ones(3))
    report = checker.report()
    assert report.verdict == "match" and not report.unchecked, str(report)


def test_an_output_is_not_a_view_of_what_a_temporary_held():
    class Box:
        def fill(self, content):
            self.content = content

        __init__ = fill  # as after a decorator, which hides that the box is new

    with checking() as checker:
        torch.compile(lambda x: Box(x * 2).content, backend="eager")(torch.ones(3))
    report = checker.report()
    assert report.verdict == "match" and "view of" not in str(report), str(report)


def test_the_steps_on_a_tensor_subclass_are_checked():
    class Tagged(torch.Tensor):
        pass

    def step(x, total):
        return x.sin() * total.add_(1).sum()

    x, total = Tagged([1, 2, 3]), Tagged([4, 5, 6])
    with checking() as checker:
        torch.compile(step)(x.requires_grad_(), total).sum().backward()
    report = checker.report()
    assert report.verdict == "match" and not report.unchecked, str(report)
