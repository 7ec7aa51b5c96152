"""Gradient-boosted trees as plain lists, so that a model can store them and run them anywhere."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_BLOCK_ROWS = 1 << 14


class Trees(NamedTuple):
    """A sum of trees for each output. Every field is plain JSON.

    Attributes:
        start: Each output's value before any tree.
        trees: For each tree `[output, features, values, rights]`, with an entry for each node in
            the three lists. A row goes to the next node if its feature is at most the node's value,
            and otherwise to the node's `right`. A leaf has `right` 0, and adds its value.
    """

    start: Sequence[float]
    trees: Sequence[Sequence[Any]]

    @classmethod
    def of(cls, models: Sequence[Any]) -> "Trees":
        """The mean raw prediction of scikit-learn's fitted histogram gradient boosting models."""
        trees = []
        for model in models:
            # scikit-learn has no public way to read these trees. A test compares the predictions.
            for iteration in model._predictors:
                for output, nodes in enumerate(tree.nodes for tree in iteration):
                    leaves = np.float32(nodes["value"] / len(models))
                    values = np.where(nodes["is_leaf"], leaves, nodes["num_threshold"])
                    lists = nodes["feature_idx"], values, nodes["right"]
                    trees.append([output, *(x.tolist() for x in lists)])
        start = np.mean([np.ravel(model._baseline_prediction) for model in models], axis=0)
        return cls(start.tolist(), trees)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """`[rows, outputs]` for inputs `[rows, columns]`."""
        total = np.tile(np.asarray(self.start, np.float64), (len(x), 1))
        for begin in range(0, len(x), _BLOCK_ROWS):
            columns = np.ascontiguousarray(x[begin : begin + _BLOCK_ROWS].T, np.float64)
            for output, features, values, rights in self.trees:
                sums, pending = total[begin:, output], [(0, np.arange(columns.shape[1]))]
                while pending:
                    node, rows = pending.pop()
                    if not rights[node]:
                        sums[rows] += values[node]
                    elif len(rows):
                        left = columns[features[node]].take(rows) <= values[node]
                        pending += (
                            (node + 1, rows.compress(left)),
                            (rights[node], rows.compress(~left)),
                        )
        return total


def one_thread() -> Any:
    """Limits threads for scikit-learn, whose problems here are so small that threads only wait."""
    import sklearn.ensemble  # noqa: F401  # Only libraries that are loaded get the limit.
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)
