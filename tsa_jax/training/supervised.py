"""The supervised phases: a plain classifier of all training classes, or of one cluster's."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import cross_entropy, mask_logits
from tsa_jax.core.settings import Settings
from tsa_jax.core.types import Batch, Learner, Metrics, PyTree
from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.data.images.episodes import ImageTasks
from tsa_jax.data.images.labelled_batches import LabelledImages, PooledImages
from tsa_jax.io.checkpoints import Checkpoints
from tsa_jax.models import grafting
from tsa_jax.models.model import as_model
from tsa_jax.training import batches, loop, optimizers
from tsa_jax.training.muon import muon
from tsa_jax.training.task_mapper import map_over_tasks
from tsa_jax.training.updates import meta_update

# Batch norm works within groups of this many images, whatever the number of devices.
GROUP = 32
_STATISTICS_GROUPS = 128
_SMOOTHING, _WEIGHT_DECAY = 0.1, 0.05
Network = Callable[[int | None], Any]
Log = Callable[[int, dict[str, float]], None]


def warm_start(
    network: Network,
    datasets: ImageDataset | Sequence[ImageDataset],
    *,
    steps: int,
    batch: int = 128,
    learning_rate: float = 6e-3,
    muon_rate: float = 0.0,
    seed: int = 0,
    task_chunk: int | None = None,
    checkpoints: Checkpoints | None = None,
    log: Log | None = None,
    label: str | None = None,
) -> PyTree:
    """Trains `network(classes)` on the training classes, for one cycle of AdamW.

    Args:
        network: `outputs -> module`, where `None` asks for features.
        batch: Images in a step; a multiple of 32.
        muon_rate: If above 0, Muon takes the convolution kernels over from AdamW, and at the
            peak moves each by this share of its size. That suits kernels before a batch norm.
        checkpoints, log, label: As in `train`.

    Returns:
        What `graft` takes: the `weights` of `network(None)`, their batch-norm `stats`, and the
        features' `centre`.
    """
    images = LabelledImages(datasets, batch=GROUP, seed=seed)
    options = {"checkpoints": checkpoints, "log": log, "label": label}
    rule = optimizer(learning_rate, muon_rate)
    return _supervise(network, images, None, steps, batch, rule, seed, task_chunk, options)


def warm_clusters(
    network: Network,
    starts: PyTree,
    tasks: ImageTasks,
    labels: np.ndarray,
    *,
    steps: int,
    batch: int = 128,
    learning_rate: float = 6e-3,
    muon_rate: float = 0.0,
    seed: int = 0,
    task_chunk: int | None = None,
    checkpoints: Callable[[int], Checkpoints] | None = None,
    log: Log | None = None,
    label: str | None = None,
) -> PyTree:
    """Trains each cluster's start as `warm_start` does, on the classes of its own tasks.

    The clusters take their turns. With every label 0 this is the single control's phase: it takes
    the same steps in all, and draws from the same classes in the same proportions.

    Args:
        starts: A stack of a learner's parameters, such as `Clustered.initializations`.
        labels: The cluster of each of the first training tasks, as `cluster_tasks` gives them.
        steps: For all clusters together, which share them by size.
        checkpoints: Gives those of a cluster, by its number.
    """
    count, labels = len(jax.tree.leaves(starts)[0]), np.asarray(labels)
    classes = tasks.classes("train", np.arange(len(labels)))
    shares = share_steps(steps, np.bincount(labels, minlength=count))
    trained, rule = [], optimizer(learning_rate, muon_rate)
    for cluster, share in enumerate(shares):
        params = jax.tree.map(lambda stack, i=cluster: stack[i], starts)
        if share:
            images = PooledImages(
                tasks.datasets, classes[labels == cluster], batch=GROUP, seed=seed
            )
            options = {
                "checkpoints": checkpoints and checkpoints(cluster),
                "log": log and after(sum(shares[:cluster]), log),
                "label": label and label + f", cluster {cluster + 1} of {count}" * (count > 1),
            }
            warm = _supervise(
                network, images, params, share, batch, rule, seed, task_chunk, options
            )
            params = grafting.graft(params, warm)
        trained.append(params)
    return jax.tree.map(lambda *rows: np.stack(rows), *trained)


def share_steps(steps: int, sizes: np.ndarray) -> list[int]:
    """Whole numbers in proportion to `sizes`, which add up to `steps`."""
    return np.diff(steps * np.cumsum(sizes) // np.sum(sizes), prepend=0).tolist()


def shapes(network: Network, support: PyTree) -> PyTree:
    """The structure of what `warm_start` returns, for images shaped as those of `support`."""
    extractor = as_model(network(None))

    def blank() -> PyTree:
        inputs = jnp.zeros(support.inputs.shape)
        weights = extractor.init(jax.random.key(0), inputs)
        features, stats = extractor.apply(weights, inputs)
        return {"weights": weights, "stats": stats, "centre": features[0]}

    return jax.eval_shape(blank)


def options(config: Settings) -> dict[str, Any]:
    """A run's settings, as the supervised phases take them."""
    rate = {"batch": config.warm_batch, "learning_rate": config.warm_lr}
    rate["muon_rate"] = config.warm_muon
    return {**rate, "seed": config.seed, "task_chunk": config.task_chunk}


def classifier(network: Network, classes: int) -> Learner:
    """To the trainer, a group of labelled images is a task that needs no adaptation.

    A `Padded` group is told apart from its own `classes` only.
    """
    model = as_model(network(classes))

    def loss(params: PyTree, key: jax.Array, group: Any) -> tuple[jax.Array, Metrics]:
        among = jnp.ones(classes) if group.classes is None else group.classes
        targets = (1 - _SMOOTHING) * jax.nn.one_hot(group.targets, classes)
        targets += _SMOOTHING * among / among.sum()
        logits = mask_logits(model.apply(params, group.inputs, key=key)[0], group.classes)
        return cross_entropy(logits, targets), {}

    return Learner(
        init=lambda key, group: model.init(key, group.inputs),
        adapt=lambda params, key, group: params,
        loss=loss,
        predict=lambda params, inputs: model.apply(params, inputs)[0],
    )


def optimizer(learning_rate: float, muon_rate: float) -> optax.GradientTransformation:
    """The supervised phases' optimizer, at its peak rate."""
    adamw = optax.adamw(
        learning_rate,
        weight_decay=_WEIGHT_DECAY,
        mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )
    return muon(muon_rate, adamw) if muon_rate else adamw


def measurer(network: Network, seed: int, task_chunk: int | None) -> Callable[..., PyTree]:
    """`(weights, images) -> what warm_start returns`, compiled once for all calls."""
    extractor = as_model(network(None))

    def measure(weights: PyTree, key: jax.Array, group: Batch) -> PyTree:
        features, stats = extractor.apply(weights, group.inputs)
        return {"stats": stats, "centre": features.mean(0)}

    collect = map_over_tasks(measure, task_chunk)  # type: ignore[arg-type]

    def measured(weights: PyTree, images: Any) -> PyTree:
        each = collect(weights, images, "train", _STATISTICS_GROUPS, seed, None)
        return {"weights": weights, **jax.tree.map(lambda rows: rows.mean(0), each)}

    return measured


def _supervise(
    network: Network,
    images: Any,
    start: PyTree,
    steps: int,
    batch: int,
    rule: optax.GradientTransformation,
    seed: int,
    task_chunk: int | None,
    options: dict[str, Any],
) -> PyTree:
    """The classifier's head starts afresh, and the rest from the learner's `start`, if given."""
    if batch < GROUP or batch % GROUP:
        raise UserError(f"batch must be a multiple of {GROUP}, not {batch}.")
    learner = classifier(network, images.num_classes)
    example = batches.build(images, "train", np.zeros((), int))
    like = shapes(network, example)["weights"]
    params = jax.device_get(jax.jit(learner.init)(jax.random.key(seed), example))
    params = grafting.insert(
        params, grafting.weights_within(params if start is None else start, like)
    )
    params = loop.train(
        meta_update(learner, rule, task_chunk=task_chunk),
        params,
        images,
        steps=steps,
        meta_batch=batch // GROUP,
        schedule=optimizers.schedule("one_cycle", steps),
        seed=seed,
        **options,
    )
    return measurer(network, seed, task_chunk)(grafting.weights_within(params, like), images)


def after(steps: int, log: Log) -> Log:
    """`log`, for a stretch that begins after so many steps."""
    return lambda step, values: log(steps + step, values)
