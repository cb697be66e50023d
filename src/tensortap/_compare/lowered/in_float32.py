"""The code that a user pastes to keep some lines and modules of a model in float32."""

# ruff: noqa: I001
# mypy: allow-untyped-defs, allow-untyped-calls, allow-subclassing-any
import os, sys, torch  # noqa: E401
from torch.utils._pytree import tree_leaves, tree_map


class InFloat32(torch.overrides.TorchFunctionMode):
    """Computes the modules and lines in `keep` in float32, with the reference's weights."""

    def __init__(self, keep, model=None, reference=None):
        self.keep, self.exact = keep, torch.utils.weak.WeakIdKeyDictionary()
        self.paths = {x: path for path, x in model.named_modules()} if model is not None else {}
        for tensors in (torch.nn.Module.parameters, torch.nn.Module.buffers) if self.paths else ():
            self.exact.update(zip(tensors(model), tensors(reference), strict=False))

    def is_kept(self, frame):
        line = None
        while frame and frame.f_code.co_name != "_call_impl":
            if not (line or frame.f_globals.get("__name__", "").startswith("torch.")):
                line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            frame = frame.f_back
        return line in self.keep or (frame and self.paths.get(frame.f_locals["self"]) in self.keep)

    def widened(self, x):
        if not (torch.is_tensor(x) and x.is_floating_point()):
            return torch.float32 if x is torch.float16 or x is torch.bfloat16 else x
        is_known = x in self.exact and x.equal(self.exact[x].to(x))
        return (self.exact[x] if is_known else x).to(x.device, torch.float32, copy=True)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if not self.is_kept(sys._getframe(1)):
            return function(*args, **(kwargs or {}))
        wide_args, wide_kwargs = tree_map(self.widened, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        for at, x in enumerate(tree_leaves(result)):
            if torch.is_tensor(x) and x.is_floating_point():
                with torch.autocast(x.device.type, enabled=False):
                    self.exact[x] = tree_leaves(function(*wide_args, **wide_kwargs))[at]
                if x._base is None:
                    x.data.copy_(self.exact[x])
        return result
