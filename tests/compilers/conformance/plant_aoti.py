"""A package is made of Inductor's kernels, by Inductor's passes."""

from compilers.conformance.plant_inductor import crashing_sine, wrong_pass, wrong_sine

__all__ = ["crashing_sine", "wrong_pass", "wrong_sine"]
