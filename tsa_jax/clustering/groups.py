"""Whether tasks fall into separate groups, and how many.

k-means returns k clusters whether or not there are groups. To tell, each pair of clusters is
projected onto the line through their means, and the distance between the means is divided by
their mean standard deviation along it. One Gaussian cut in two gives 2.7, and one uniform blob
3.5; groups with a gap between them give more.
"""

import itertools
from typing import NamedTuple

import numpy as np

SEPARATE = 4.0
_MOST_GROUPS = 8
_LEAST_TASKS = 10  # A group needs this many tasks for its spread to be estimated.
_LEAST_SHARE = 0.02  # A group with a smaller share of the tasks would hardly be trained.
_COMPONENTS = 10  # In many dimensions, any split of a few points looks clean.


class Groups(NamedTuple):
    """How many separate groups there are, and the separation of the closest two.

    With one group, the separation is the best that any split reached.
    """

    number: int
    separation: float


def principal_components(points: np.ndarray) -> np.ndarray:
    """The points in their leading principal directions."""
    centred = points.astype(np.float64) - points.mean(0, dtype=np.float64)
    directions = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :_COMPONENTS]
    largest = directions[np.abs(directions).argmax(0), np.arange(directions.shape[1])]
    return (centred @ (directions * np.sign(largest))).astype(np.float32)


def separation(points: np.ndarray, labels: np.ndarray, clusters: int) -> float:
    """How far apart the closest two clusters are, in standard deviations; 0 if one is tiny."""
    members = [points[labels == cluster] for cluster in range(clusters)]
    if min(map(len, members)) < max(_LEAST_TASKS, _LEAST_SHARE * len(points)):
        return 0.0

    def apart(a: np.ndarray, b: np.ndarray) -> float:
        line = a.mean(0) - b.mean(0)
        length = float(line @ line)
        return length / max(float((a @ line).std() + (b @ line).std()) / 2, 1e-3 * length, 1e-30)

    return min(apart(a, b) for a, b in itertools.combinations(members, 2))


def most_groups(tasks: int) -> int:
    """The largest number of groups that `find_groups` can find among so many tasks."""
    return max(1, min(_MOST_GROUPS, tasks // _LEAST_TASKS))


def find_groups(seed: int, components: np.ndarray) -> Groups:
    """Finds the largest k for which all the k-means clusters are separate from each other.

    Args:
        components: `[tasks, dimensions]`, from `principal_components`.
    """
    from sklearn.cluster import KMeans  # Ours would take far longer to compile, once for each k.

    most = min(most_groups(len(components)), len(np.unique(components, axis=0)))
    fits = {k: KMeans(k, n_init=4, random_state=seed).fit(components) for k in range(2, most + 1)}
    tried = [Groups(k, separation(components, fit.labels_, k)) for k, fit in fits.items()]
    separate = [groups for groups in tried if groups.separation > SEPARATE]
    return separate[-1] if separate else Groups(1, max((g.separation for g in tried), default=0.0))
