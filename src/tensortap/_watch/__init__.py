"""Watching a real run: its calls, judging and recording. Only `torch_compile` knows torch."""
