"""The trainer, the evaluator and the clustering pass. They know no particular method."""
