"""Changes to a model that let it be exported, whatever the compiler."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator

import torch

from tensortap._core.experiments import UntriedWorkaround, execute
from tensortap._core.results import Results
from tensortap._models.pytorch.model import TorchModel

_AS_BUFFERS = """\
# Before the export, make buffers of the state that the model keeps in plain attributes:
for path in {paths}:
    owner, _, name = path.rpartition(".")
    module = model.get_submodule(owner)
    module.register_buffer(name, vars(module).pop(name), persistent=False)"""


def for_state(
    model: TorchModel, run: Callable[[TorchModel], Results]
) -> Iterator[UntriedWorkaround]:
    """An export takes a tensor in a plain attribute for a constant. `run` compiles a model."""
    if model.exported or not isinstance(model.function, torch.nn.Module):
        return
    changed = model.reference().keys()
    attributes = (
        f"{owner}.{name}".lstrip(".")
        for owner, module in model.function.named_modules()
        for name, value in vars(module).items()
        if torch.is_tensor(value)
    )
    if paths := [path for path in attributes if path in changed]:
        text = _AS_BUFFERS.format(paths=paths)
        yield UntriedWorkaround("operation", text, functools.partial(_run_edited, model, text, run))


def _run_edited(model: TorchModel, text: str, run: Callable[[TorchModel], Results]) -> Results:
    """On a copy of the modules, which shares their tensors."""
    twin = copy.deepcopy(model.function, {id(tensor): tensor for tensor in model.tensors()})
    return run(TorchModel(execute(text, model=twin)["model"], model.call))
