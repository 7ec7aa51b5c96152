"""The kinds of task. Each opens its data, scores a model on it, and decodes its answers."""
