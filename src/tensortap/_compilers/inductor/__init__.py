"""The `inductor` back end: the real kernels, with the buffers between them read."""
