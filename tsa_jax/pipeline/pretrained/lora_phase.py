"""The phase that trains each cluster's low-rank adapters inside the network's last blocks.

The adapters are trained by the prototype loss on batches of their cluster's classes. Then their
output is whitened, and validation chooses how much weight their logits get.
"""

import logging
from collections.abc import Sequence

import numpy as np

from tsa_jax.core import parallel
from tsa_jax.core.parallel import Call
from tsa_jax.core.types import Clustered, PyTree
from tsa_jax.data import draws
from tsa_jax.learners import fallback
from tsa_jax.learners.lora_head import TUNED, LoraParams
from tsa_jax.models import adapter
from tsa_jax.models.pretrained.features import TOKENS
from tsa_jax.pipeline.phase import Run
from tsa_jax.pipeline.pretrained.cluster_classes import class_shares, training_classes
from tsa_jax.pipeline.pretrained.token_tasks import TokenTasks
from tsa_jax.pipeline.recipe import title_of
from tsa_jax.training import dispatch
from tsa_jax.training.evaluation import evaluate
from tsa_jax.training.lora_training import CLASSES, EXAMPLES, Group, adapter_update, train_adapters

_SHARES = (0.0, 0.4, 0.6, 0.8, 1.0)
_log = logging.getLogger(__name__)


class _Groups:
    """A task source in which group `i` holds training classes of cluster `i % clusters`.

    A group's classes are of one dataset, as a task's are.

    Args:
        shares: `[clusters, classes]`, how often each cluster's tasks have each class.
        adapters: How many adapters are trained: one for each cluster, or one for all.
    """

    domains = ("all",)

    def __init__(self, tasks: TokenTasks, shares: np.ndarray, adapters: int) -> None:
        self._tasks, self._shares, self._adapters = tasks, shares, adapters
        sizes = [len(dataset.classes("train")) for dataset in tasks.datasets]
        self._dataset_of, self._ways = (
            np.repeat(np.arange(len(sizes)), sizes),
            min(CLASSES, *sizes),
        )

    def sample(self, split: str, indices: np.ndarray) -> PyTree:
        indices, counts = np.atleast_1d(indices), self._tasks.counts("train")
        keys = draws.split(draws.keys(indices, self._tasks.seed, "lora"), 3).T
        # Sorting by log weight plus Gumbel noise draws without replacement. The first draw of a
        # class chooses the dataset.
        weights = np.log(self._shares[indices % len(self._shares)] + 1e-30)
        first, rest = (
            weights - np.log(-np.log(draws.uniform(draws.split(key, len(counts))) + 1e-300))
            for key in keys[:2]
        )
        same_dataset = self._dataset_of == self._dataset_of[first.argmax(1), None]
        classes = np.argsort(np.where(same_dataset, -rest, np.inf), 1)[:, : self._ways]
        positions = draws.distinct(draws.split(keys[2], self._ways), counts[classes], EXAMPLES)
        rows = ((np.cumsum(counts) - counts)[classes, None] + positions).reshape(len(indices), -1)
        tokens = self._tasks.features("train")[TOKENS][rows]
        return Group(tokens, (indices % self._adapters).astype(np.int32))


def train(name: str, run: Run, params: PyTree) -> PyTree:
    """Returns the model or control called `name` with trained adapters inside the network."""
    config, tasks, each = run.plan.config, run.tasks, fallback.learned_parts(params)
    shares = class_shares(run, by_cluster=config.clustered)
    with run.directory.training(f"{name}_lora") as outputs:
        loras = train_adapters(
            tasks.blocks.model(config.lora_rank),
            [part.lora for part in each],
            _Groups(tasks, shares, len(each)),
            steps=config.lora_steps,
            groups_per_step=len(shares),
            task_chunk=config.task_chunk,
            seed=config.seed,
            label=f"Training the LoRA of {title_of(config, name)}",
            **outputs,
        )
    trained = [
        part._replace(lora=lora, whitening=part.whitening | _whitening(run, lora, classes))
        for part, lora, classes in zip(each, loras, training_classes(run, len(each)), strict=True)
    ]
    return _with_best_shares(run, params, trained)


def calls(is_clustered: bool, run: Run, clusters: int) -> list[Call]:
    """The programs that `train` would run, besides those of validation."""
    groups = clusters if run.plan.config.clustered else len(run.tasks.domains)
    adapters, lora = groups if is_clustered else 1, run.plan.placeholders().learned.lora
    source = _Groups(run.tasks, np.ones((groups, len(run.tasks.counts("train")))), adapters)
    update = adapter_update(run.tasks.blocks.model_of(lora), run.plan.config.task_chunk)
    step = dispatch.step_call(update, parallel.placeholders(lora, adapters), source, groups)
    return [step, run.tasks.blocks.call(lora, run.plan.problem.support.inputs[TOKENS].shape[1:])]


def _whitening(run: Run, lora: PyTree, classes: adapter.Classes) -> PyTree:
    def fit() -> PyTree:
        features = np.zeros((run.tasks.counts("train").sum(), 1, run.tasks.width("train")), "f4")
        rows = np.r_[tuple(rows for rows, _ in classes)]
        features[rows, 0] = run.tasks.tuned(lora, "train", rows)
        return adapter.whitening({TUNED: features}, classes, run.plan.config.adapter_rank)

    return parallel.from_leader(fit)


def _with_best_shares(run: Run, params: PyTree, each: Sequence[LoraParams]) -> PyTree:
    """Gives each adapter the share that scores best on the validation tasks routed to it."""
    plan, config = run.plan, run.plan.config

    def with_shares(shares: Sequence[float]) -> PyTree:
        pairs = zip(each, shares, strict=True)
        parts = [part._replace(share=np.float32(share)) for part, share in pairs]
        return fallback.with_learned_parts(params, parts)

    def totals(share: float) -> np.ndarray:
        found = evaluate(
            plan.learner_for(params),
            with_shares([share] * len(each)),
            run.tasks,
            plan.problem.metric_fn,
            split="val",
            episodes=config.val_episodes,
            seed=config.seed,
            task_chunk=config.task_chunk,
        )
        routed = found.clusters if isinstance(params, Clustered) else [0] * len(found.per_episode)
        return np.bincount(routed, found.per_episode, len(each))

    best = [_SHARES[i] for i in np.argmax([totals(share) for share in _SHARES], 0)]
    _log.info("Validation gives the LoRA's logits a weight of %s.", ", ".join(map(str, best)))
    return with_shares(best)
