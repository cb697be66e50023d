import pytest
import torch
import transformers
from compilers.dynamo.faults import planted

import tensortap as tt

pytestmark = pytest.mark.slow
TEXT = "A debugger that lies is worse than none, so every step is judged alone against"


def distilgpt2(dtype=torch.float32, **settings):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **settings)
    model.config.use_cache = False
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model.eval(), torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("build", "backward"),
    [
        (distilgpt2, False),
        (lambda: distilgpt2(torch.bfloat16), False),
        (resnet50, False),
        (distilgpt2, True),
    ],
    ids=["distilgpt2", "distilgpt2 in bfloat16", "resnet-50", "distilgpt2 backward"],
)
@pytest.mark.sampled(every=4)
def test_a_healthy_model_is_cleared(build, backward):
    report = tt.check(*build(), backward=backward)
    assert report.verdict in ("match", "benign"), report
    assert report.undisturbed is True or (backward and report.undisturbed is None)
    assert report.coverage.checked >= 0.9 * report.coverage.steps
    assert not report.warnings


def test_a_kernel_fault_is_traced_to_its_layer_and_line():
    model, inputs = distilgpt2()
    with planted("codegen", "tanh", model.transformer.h[3]):
        report = tt.check(model, inputs, budget=0)
    assert report.culprit.module == "transformer.h.3.mlp.act", report
    assert "torch.tanh(" in str(report)


@pytest.mark.parametrize(
    ("stage", "name", "phase"),
    [
        *((stage, "tanh", "forward") for stage in ("dynamo", "autograd", "decomposition")),
        ("graph-pass", "tanh", "forward"),
        *((stage, "pow", "backward") for stage in ("autograd", "decomposition", "graph-pass")),
        ("codegen", "pow", "backward"),
    ],
)
@pytest.mark.sampled(every=7)
def test_a_fault_of_each_stage_is_located(stage, name, phase):
    whole, inputs = distilgpt2(n_layer=2)
    model = whole.transformer
    # Most of the time would go to the gradient of the vocabulary.
    embeddings = model.wte(inputs["input_ids"]).detach()
    with planted(stage, name, model.h[1], phase):
        backward = phase == "backward"
        report = tt.check(model, {"inputs_embeds": embeddings}, backward=backward, budget=0)
    culprit = report.culprit
    assert (culprit.stage, culprit.phase) == (stage, phase), report
    assert culprit.module.startswith("h.1."), report
    assert "torch.tanh(" in str(report)


@pytest.mark.parametrize("backend", ["fx", "inductor"])
def test_a_glob_yields_a_blocks_values_as_forward_hooks_see_them(backend):
    model, inputs = distilgpt2()
    events, hooked = [], {}
    tt.load(model, inputs, backend=backend).run(on_event=events.append, select="*.h.3.mlp*")
    for name in ("c_fc", "act", "c_proj"):
        path = f"transformer.h.3.mlp.{name}"
        hook = lambda module, args, output, path=path: hooked.update({path: output})  # noqa: E731
        model.get_submodule(path).register_forward_hook(hook)
    with torch.no_grad():
        model(**inputs)
    assert all(event.module.startswith("transformer.h.3.mlp") for event in events)
    last = {event.module: event.value for event in events}
    for path, output in hooked.items():
        torch.testing.assert_close(last[path], output, rtol=1e-3, atol=1e-3)
