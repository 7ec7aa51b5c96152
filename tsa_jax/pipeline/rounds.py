"""Warming the clusters together in rounds, between which validation may change the course."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.clustering.k_means import nearest
from tsa_jax.core.losses import mean_over, outputs_on
from tsa_jax.core.types import Clustered, PyTree, Task
from tsa_jax.data.images.cluster_images import ClusterImages
from tsa_jax.data.images.episodes import ImageTasks
from tsa_jax.io.workdir import Workdir
from tsa_jax.pipeline import sharing
from tsa_jax.pipeline.joint_warming import JointWarming
from tsa_jax.pipeline.plan import Plan
from tsa_jax.training import supervised
from tsa_jax.training.evaluation import Evaluation
from tsa_jax.training.task_mapper import map_over_tasks

_BY_SIZE = 0.25  # Of steps that are shared by gain. Scores are noisy, so no cluster is starved.


def warm_in_rounds(
    plan: Plan,
    tasks: ImageTasks,
    starts: Clustered,
    labels: np.ndarray,
    *,
    validate: Callable[[Clustered], Evaluation],
    directory: Workdir,
    phase: str,
    label: str,
) -> Clustered:
    """Takes `cluster_warm_steps` supervised steps from `starts`.

    Each round has checkpoints of its own. A resumed run validates the finished ones again, and so
    takes the same course.
    """
    config, count, log = plan.config, len(starts.centroids), directory.logger(phase)
    classes = tasks.classes("train", np.arange(len(labels)))
    shares: np.ndarray = np.bincount(labels, minlength=count)

    def draws() -> ClusterImages:
        options = {"batch": supervised.GROUP, "seed": config.seed}
        return ClusterImages(tasks.datasets, classes, labels, shares, **options)

    images, steps, notes = draws(), config.cluster_warm_steps, []
    joint = JointWarming(
        plan.network,
        starts.initializations,
        sharing.own_weights(plan),
        images,
        steps=steps,
        **supervised.options(config),
    )

    def current() -> Clustered:
        return starts._replace(initializations=joint.stack(images))

    steered = config.stop_each or config.share_steps == "gain" or config.recluster
    rounds = min(config.cluster_rounds, steps) if steered and count > 1 else 1
    by_gain, stopped = (x and rounds > 1 for x in (config.share_steps == "gain", config.stop_each))
    before = validate(current()) if by_gain else None
    best, best_parts = starts.initializations, np.full(count, -np.inf)
    for number in range(rounds):
        first, end = steps * number // rounds, steps * (number + 1) // rounds
        checkpoints = directory.checkpoints(f"{phase}_round{number}")
        title = label + f", round {number + 1} of {rounds}" * (rounds > 1)
        joint.train(
            images,
            first,
            end,
            checkpoints=checkpoints,
            log=supervised.after(first, log),
            label=title,
        )
        notes.append(checkpoints.notes())
        params = current()
        if config.recluster and end < steps:
            centroids, labels = recluster(plan, tasks, params, len(labels))
            starts, params = (x._replace(centroids=centroids) for x in (starts, params))
        taken, shares = shares, np.bincount(labels, minlength=count)
        if by_gain or stopped:
            now = validate(params)
            log(end, {"val": now.mean})
            parts = _by_cluster(now.per_episode, now, count)
            parts = np.full(count, now.mean) if config.shared_blocks else parts
            better = parts >= best_parts  # A cluster that no validation task reaches trains on.
            best, best_parts = _rows(better, (params.initializations, parts), (best, best_parts))
        if before is not None:
            gains = _by_cluster(now.per_episode - before.per_episode, now, count)
            shares, before = share_by_gain(gains, taken, shares), now
        images = draws()
    directory.note_seconds(phase, sum(note.get("seconds", 0.0) for note in notes), notes)
    return params._replace(initializations=best) if stopped else params


def _by_cluster(values: np.ndarray, found: Evaluation, count: int) -> np.ndarray:
    return np.bincount(np.asarray(found.clusters), values, count)


def _rows(chosen: np.ndarray, new: PyTree, old: PyTree) -> PyTree:
    """The `chosen` clusters' rows of `new`, and the others' of `old`."""
    return jax.tree.map(lambda x, y: np.where(chosen, x.T, y.T).T, new, old)


def share_by_gain(gains: np.ndarray, taken: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The next round's shares: most go by the score that each cluster gained for a step `taken`."""
    sizes = sizes / sizes.sum()
    rates = np.divide(gains, taken, out=np.zeros(len(gains)), where=(gains > 0) & (taken > 0))
    rates *= sizes > 0
    return _BY_SIZE * sizes + (1 - _BY_SIZE) * rates / rates.sum() if rates.any() else sizes


def recluster(
    plan: Plan, tasks: ImageTasks, params: Clustered, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """New centroids, and the cluster that they route each of the first `count` tasks to.

    A centroid moves to the mean signature of the training tasks that its cluster answers best.
    """
    signature, learner = plan.signature(), plan.adapting_for(0)

    def preference(params: Clustered, key: jax.Array, task: Task) -> PyTree:
        def loss(start: PyTree) -> jax.Array:
            outputs = outputs_on(learner, learner.adapt(start, key, task.support), task.query)
            return jnp.nan_to_num(mean_over(plan.problem.loss_fn, outputs, task.query), nan=jnp.inf)

        liked = jnp.argmin(jax.lax.map(loss, params.initializations))
        return signature(params.reference, key, task.support), liked

    collect = plan.once("preferences", lambda: map_over_tasks(preference, plan.config.task_chunk))
    points, liked = collect(params, tasks, "train", count, plan.config.seed, "Clustering again")
    centroids = np.array(params.centroids)
    for cluster in np.unique(liked):
        centroids[cluster] = points[liked == cluster].mean(0)
    return centroids, np.asarray(jax.lax.map(lambda point: nearest(point, centroids), points))
