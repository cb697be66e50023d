"""`tensortap --version`, which imports no compiler."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import platform

from tensortap._core import registry


class ShowVersions(argparse.Action):
    """The action that prints our version and those of the frameworks."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print(f"tensortap {importlib.metadata.version('tensortap')}")
        print(f"  {'python':12} {platform.python_version()}")
        # By module, since builds go by other names, such as onnxruntime-gpu.
        distributions = importlib.metadata.packages_distributions()
        for module, extra in registry.extras().items():
            if module in distributions:
                state = importlib.metadata.version(distributions[module][0])
            elif importlib.util.find_spec(module):
                state = "found, but not installed as a package"
            else:
                state = f"not found: pip install 'tensortap[{extra}]'"
            print(f"  {module:12} {state}")
        parser.exit()
