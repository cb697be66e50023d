"""Cutting a fault out of a model under `torch.compile`."""
