"""Observers that show a run: numbering, selecting, logging, statistics and timing."""
