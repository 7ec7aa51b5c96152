"""Paths, locks and the files of a run: checkpoints, models, logs and results."""
