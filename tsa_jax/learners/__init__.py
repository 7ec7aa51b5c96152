"""Meta-learning methods, one to a file."""
