"""Both ways to judge a compiled model, which must come to the same verdict."""

import torch
from torch.utils._pytree import tree_leaves

import tensortap as tt

CLEAR = ("match", "benign")


def watched(model, *inputs, backward=False, **keywords):
    torch.compiler.reset()
    with tt.watch(check_every=1) as watcher, torch.set_grad_enabled(backward):
        outputs = tree_leaves(torch.compile(model, **keywords)(*inputs))
        if backward:
            sum((y * torch.randn_like(y)).sum() for y in outputs if y.requires_grad).backward()
    (report,) = watcher.reports
    return report


def both(model, *inputs, backward=False):
    """The reports of a check and of a watch."""
    torch.manual_seed(0)
    checked = tt.check(model, inputs, backward=backward, budget=0)
    return checked, watched(model, *inputs, backward=backward)


def assert_cleared(*reports):
    for report in reports:
        assert report.verdict in CLEAR, str(report)
        assert not any("is wrong" in warning for warning in report.warnings), str(report)


def assert_located(line, *reports):
    for report in reports:
        assert report.verdict == "fault", str(report)
        assert line in [each.line for each in report.culprit.lines[:3]], str(report)
