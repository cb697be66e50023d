"""Judging the stages before the kernels, by holding what they produce to eager PyTorch."""
