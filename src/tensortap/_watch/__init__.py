"""Watching a real run: its calls, the birthplace of a NaN, judging, and recording."""
