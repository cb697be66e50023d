"""Following the operations that PyTorch runs outside compiled code."""
