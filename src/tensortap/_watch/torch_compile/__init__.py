"""Following the calls that a running program makes to functions under `torch.compile`."""
