"""What all features need of PyTorch: its private names, and its tensors as arrays."""
