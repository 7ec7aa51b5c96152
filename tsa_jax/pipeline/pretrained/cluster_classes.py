"""Which training classes each cluster's tasks have, and how often."""

import numpy as np

from tsa_jax.models.adapter import Classes
from tsa_jax.pipeline.phase import Run
from tsa_jax.pipeline.recipe import cluster_labels


def class_shares(run: Run, *, by_cluster: bool) -> np.ndarray:
    """`[groups, classes]`, with rows that sum to 1. The groups are clusters, or else datasets."""
    if by_cluster:
        labels = cluster_labels(run.directory)
        return _shares(run, labels, labels.max() + 1)
    domains = len(run.tasks.domains)
    return _shares(run, np.arange(run.plan.config.cluster_tasks) % domains, domains)


def training_classes(run: Run, clusters: int = 1) -> list[Classes]:
    """Each cluster's classes, as their rows among the training features and their shares."""
    count, sizes = run.plan.config.cluster_tasks, run.tasks.counts("train")
    labels = cluster_labels(run.directory) if clusters > 1 else np.zeros(count, int)
    rows = [slice(end - size, end) for end, size in zip(np.cumsum(sizes), sizes, strict=True)]
    return [
        [(rows[i], shares[i]) for i in np.flatnonzero(shares)]
        for shares in _shares(run, labels, clusters)
    ]


def _shares(run: Run, labels: np.ndarray, groups: int) -> np.ndarray:
    """A group without tasks gets the classes of all."""
    drawn, found = run.tasks.classes("train", np.arange(len(labels))), []
    for group in range(groups):
        theirs = drawn[labels == group] if group in labels else drawn
        times = np.bincount(theirs[theirs >= 0], minlength=len(run.tasks.counts("train")))
        found.append(times / times.sum())
    return np.array(found)
