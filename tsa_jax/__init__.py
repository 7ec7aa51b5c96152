"""Task-similarity-aware meta-learning in JAX."""
