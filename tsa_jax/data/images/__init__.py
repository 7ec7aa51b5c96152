"""Image datasets, their cache, and the episodes and batches drawn from them."""
