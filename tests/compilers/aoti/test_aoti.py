"""What is particular to packages. Each takes a C++ compiler ten seconds."""

import contextlib
import zipfile

import pytest
import torch
from cli.command import tensortap
from compilers.conformance.models import Block, Counter, Net, line_of, net_inputs
from compilers.conformance.plant_aoti import wrong_sine
from compilers.dynamo.test_pretrained import distilgpt2, resnet50
from torch._inductor.codegen import cpp
from torch._inductor.virtualized import V

import tensortap as tt

pytestmark = pytest.mark.slow
SINE = line_of(Block, "torch.sin")
ROWS = {"dynamic_shapes": {"x": {0: "rows"}}}


@contextlib.contextmanager
def wrong_sine_with_cpp_wrapper():
    """A package has that wrapper too. Under the one in Python, the sine is right."""
    with pytest.MonkeyPatch.context() as patch:
        for overrides in (cpp.CppOverrides, cpp.CppVecOverrides):

            def sin(x, right=overrides.sin):
                return f"({right(x)} + {right(x)})" if V.graph.cpp_wrapper else right(x)

            patch.setattr(overrides, "sin", staticmethod(sin))
        yield


def packaged(model, path, **keywords):
    program = torch.export.export(model, net_inputs(), **keywords)
    return torch._inductor.aoti_compile_and_package(program, package_path=str(path))


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return packaged(Net(), tmp_path_factory.mktemp("aoti") / "net.pt2")


@pytest.mark.long
def test_a_fault_of_the_package_alone_is_found_by_parts():
    with wrong_sine_with_cpp_wrapper():
        report = tt.check(Net(), net_inputs(), backend="aoti", budget=600)
    assert (report.verdict, report.undisturbed) == ("fault", False), report
    assert (report.culprit.lines[0].line, report.culprit.module) == (SINE, "block"), report
    assert (report.workaround.scope, report.workaround.verified) == ("operation", True), report


def test_cpp_wrapper_is_accepted():
    report = tt.check(Net(), net_inputs(), options={"options": {"cpp_wrapper": True}})
    assert (report.verdict, report.undisturbed) == ("match", True), report
    assert "without cpp_wrapper" in str(report)


@pytest.mark.long
def test_a_fault_of_cpp_wrapper_alone_is_found_by_parts():
    with wrong_sine_with_cpp_wrapper():
        report = tt.check(
            Net(), net_inputs(), options={"options": {"cpp_wrapper": True}}, budget=600
        )
    assert (report.culprit.lines[0].line, report.culprit.pass_name) == (SINE, "cpp_wrapper"), report
    assert report.workaround.text == "options={'cpp_wrapper': False}"


def test_one_package_with_dynamic_shapes_serves_all_calls(monkeypatch):
    made, build = [], torch._inductor.aoti_compile_and_package
    monkeypatch.setattr(
        torch._inductor, "aoti_compile_and_package", lambda *a, **k: made.append(build(*a, **k))
    )
    calls = tt.Calls(net_inputs(), net_inputs(rows=33), net_inputs(rows=2))
    report = tt.check(Net(), calls, backend="aoti", options=ROWS)
    assert (report.verdict, report.calls, len(made)) == ("match", 3, 1), report


def test_the_state_inside_a_package_carries_over():
    model, x = Counter(), torch.ones(2, 4)
    report = tt.check(model, tt.Calls(x, x * 2, x * 3), backend="aoti")
    assert (report.verdict, report.calls) == ("match", 3), report
    assert "Not compared: total" in report.warnings[0]
    assert not model.total.any()


@pytest.mark.long
def test_a_package_that_forgets_its_state_is_a_fault_of_the_second_call():
    class Steps(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count.add_(1)
            return x * self.count

    x = torch.ones(4)
    build = torch._inductor.aoti_compile_and_package
    plain = torch._inductor.aoti_load_package(build(torch.export.export(Steps(), (x,))))
    if [plain(x)[0], plain(x)[0]] == [1, 2]:
        pytest.skip("this release does not have the bug")
    report = tt.check(Steps(), tt.Calls(x, x), backend="aoti", budget=600)
    assert (report.verdict, report.culprit.call) == ("fault", 1), report
    assert report.culprit.lines[0].line == line_of(Steps, "add_")
    assert "needs the earlier calls" in str(report) and report.workaround.scope == "backend"


@pytest.mark.long
def test_a_call_with_other_strides_is_told():
    (x,) = net_inputs()
    report = tt.check(Net(), tt.Calls(x, x.T.contiguous().T), backend="aoti")
    assert report.verdict == "match" or "other strides than x" in str(report), report


def test_a_given_package_is_cleared(package):
    assert tt.compare(Net(), package, net_inputs(seed=2)).verdict == "match"
    loaded = torch._inductor.aoti_load_package(package)
    report = tt.compare(Net(), loaded, net_inputs(seed=2))
    assert report.verdict == "match", report


def test_a_given_package_with_other_weights_diverges_at_them(package):
    net = Net()
    net.block.fc.weight.data += 1
    report = tt.compare(net, package, net_inputs())
    assert (report.verdict, report.culprit.values) == ("diverged", ("block.fc.weight",)), report
    assert report.culprit.module == "block.fc" and "it is right" in str(report)


@pytest.mark.long
def test_a_given_package_of_other_code_diverges(tmp_path):
    with wrong_sine():
        path = packaged(Net(), tmp_path / "net.pt2")
    report = tt.compare(Net(), path, net_inputs())
    assert report.verdict == "diverged" and "other code" in str(report), report


def test_the_fault_of_a_given_package_is_located(tmp_path):
    with wrong_sine():
        report = tt.compare(Net(), packaged(Net(), tmp_path / "net.pt2"), net_inputs(), budget=0)
    assert report.verdict == "fault" and "has the same fault" in str(report), report
    assert SINE in [line.line for line in report.culprit.lines[:3]]


def test_inputs_that_a_given_package_does_not_take_are_refused(package):
    with pytest.raises(tt.Error, match="does not run on these inputs"):
        tt.compare(Net(), package, net_inputs(rows=2))
    called = torch._inductor.aoti_load_package(package)
    called(*net_inputs())
    with pytest.raises(tt.Error, match=r"input 0 has the shape \[2, "):
        tt.compare(Net(), called, net_inputs(rows=2))


def test_an_archive_of_several_models_is_refused_with_their_names(package, tmp_path):
    with zipfile.ZipFile(package) as one, zipfile.ZipFile(tmp_path / "two.pt2", "w") as two:
        for member in one.namelist():
            for name in {member.replace("/model/", f"/{x}/") for x in ("encoder", "decoder")}:
                two.writestr(name, one.read(member))
    with pytest.raises(tt.Error, match="several models: decoder"):
        tt.compare(Net(), tmp_path / "two.pt2", net_inputs())


@pytest.mark.long
@pytest.mark.parametrize("on_disk", ["pickle_weights", None])
def test_a_package_whose_library_has_no_weights_is_given_them_or_refused(on_disk, tmp_path):
    configs = {"package_constants_in_so": False, "package_constants_on_disk_format": on_disk}
    with torch._inductor.config.patch({f"aot_inductor.{k}": x for k, x in configs.items()}):
        path = packaged(Net(), tmp_path / "net.pt2")
    with contextlib.nullcontext() if on_disk else pytest.raises(tt.Error, match="its weights"):
        assert tt.compare(Net(), path, net_inputs()).verdict == "match"


def test_a_package_alone_says_to_use_compare(package):
    with pytest.raises(tt.Error, match="with compare"):
        tt.check(torch._inductor.aoti_load_package(package), net_inputs())
    tensortap("check", package).refused("tensortap compare model.py:build net.pt2")


@pytest.mark.long
@pytest.mark.parametrize("build", [distilgpt2, resnet50])
def test_a_pretrained_model_is_cleared(build):
    report = tt.check(*build(), backend="aoti")
    assert report.verdict in ("match", "benign") and not report.warnings, report
