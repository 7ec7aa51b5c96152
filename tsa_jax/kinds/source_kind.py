"""A user's own `TaskSource` as a kind of task. Its first tasks say what the problem is."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tsa_jax.core.config import Config, PartialConfig
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import accuracy, cross_entropy, mean_squared_error
from tsa_jax.core.notices import notice
from tsa_jax.core.types import Batch, Padded, PyTree, Task, TaskSource
from tsa_jax.kinds.kind import SPLITS, Problem, Record, TaskKind

_CHECKED_TASKS = 17  # Tasks of each split. It is unlikely to equal another of their dimensions.


class OwnSource(TaskKind):
    """Any object with `domains` and `sample`.

    It may also have `classify`, `outputs`, `loss_fn`, `metric_fn`, `metric` and `maximize`.
    """

    name = "source"
    draws_classes = True

    def __init__(
        self, dataset: Sequence[Any], given: PartialConfig, trained: Record | None
    ) -> None:
        self._source, self._flag = dataset[0], f"--dataset={given.dataset[0]}"
        self._check_source(len(dataset))
        self.first_tasks = {
            split: self._sample(split, np.arange(_CHECKED_TASKS)) for split in SPLITS
        }
        self._check_tasks()
        support, query = self.first_tasks["train"]
        self._one = jax.tree.map(lambda x: x[0], support)
        self.classify = bool(getattr(self._source, "classify", _holds_classes(support)))
        self._outputs = self._count_outputs(trained)
        if not _is_array(support.targets) and not hasattr(self._source, "loss_fn"):
            raise self._wrong("has targets that are not one array, so it needs a `loss_fn`")
        self.images = _is_array(support.inputs) and support.inputs.ndim == 5
        self.network = "conv4" if self.images else "mlp" if _is_array(support.inputs) else ""
        ways = self._outputs if self.classify else 1
        shots, queries = (max(1, _rows(batch) // ways) for batch in (support, query))
        self.facts = {"shots": shots, "queries": queries} | ({"ways": ways} if ways > 1 else {})

    @classmethod
    def claims(cls, dataset: Sequence[Any], given: Config) -> bool:
        return True

    @classmethod
    def restore(cls, config: Config, notes: Record) -> Problem | None:
        if notes["own_loss"] or notes["support"] is None:
            return None
        parts = _decode(notes["support"])
        return _problem(config, notes, (Batch if len(parts) == 2 else Padded)(*parts))

    def notes(self) -> Record:
        try:
            support = _encode(tuple(self._one))
        except TypeError:
            support = None
        own_loss = hasattr(self._source, "loss_fn")
        facts = {"outputs": self._outputs, "classify": self.classify}
        return facts | {"own_loss": own_loss, "support": support}

    def problem(self, config: Config) -> Problem:
        found, source = (
            _problem(config, self.notes(), jax.tree.map(_shape, self._one)),
            self._source,
        )
        found = found._replace(loss_fn=getattr(source, "loss_fn", found.loss_fn))
        if hasattr(source, "metric_fn"):
            if not hasattr(source, "maximize"):
                raise self._wrong("has a `metric_fn`, so it needs `maximize`, True or False")
            name = str(getattr(source, "metric", "score"))
            return found._replace(metric_fn=source.metric_fn, metric=name, maximize=source.maximize)
        if hasattr(source, "loss_fn") and not (self.classify and _is_array(self._one.targets)):
            return found._replace(metric_fn=source.loss_fn, metric="loss", maximize=False)
        return found

    def tasks(self, config: Config, splits: Sequence[str] = SPLITS) -> TaskSource:
        return self._source

    def episode_facts(self, config: Config, split: str) -> list[Any]:
        return [_digest(self.first_tasks[split]), list(self._source.domains)]

    def records(self) -> list[Record]:
        name, train = type(self._source).__name__, _digest(self.first_tasks["train"])
        return [{"name": name, "fingerprint": _digest(self.first_tasks), "train_tasks": train}]

    def check_splits(self) -> None:
        for split in ("train", "val"):
            if _digest(self.first_tasks[split]) == _digest(self.first_tasks["test"]):
                raise self._wrong(
                    f"gives the same tasks for the {split} and test splits, so the test would be "
                    "of tasks that training has used. Let the split decide them too, as in "
                    "np.random.default_rng([seed, ('train', 'val', 'test').index(split), index])"
                )

    def refuse_seen(self, records: list[Record], splits: Sequence[str]) -> None:
        trained_on = {record.get("train_tasks") for record in records}
        is_own_data = self.records()[0]["fingerprint"] in [x["fingerprint"] for x in records]
        for split in (split for split in splits if split != "train"):
            if _digest(self.first_tasks[split]) in trained_on:
                message = f"The {split} tasks of {self._flag} are the ones that were trained on."
                if not is_own_data:  # A stored run can always be scored again as it was.
                    raise UserError(f"{message} Give tasks that the model has not seen.")
                notice(message)

    def paper(self, run: PartialConfig) -> Record:
        return {"bn_mode": "support", "inner_lr": 0.05 if self.classify else 0.01}

    def quick(self, run: PartialConfig) -> Record:
        return {
            "inner_lr": 0.1 if self.classify else 0.01,
            "inner_steps": 3,
            "test_steps": 3,
            "inner_clip": 10.0,
            "meta_batch": 4 if self.images else 16,
            "outer_lr": 3e-3,
            "schedule": "cosine",
            "steps": 1000,
            "cluster_steps": min(1000, run.get("steps") or 1000),  # A short run stays short.
            "clusters": "auto",
            "cluster_tasks": 900,
            "signature": "magnitude" if self.classify else "weights",
            "signature_steps": 3,
            "routing_steps": 3,
            "gather": 1,
            "val_episodes": min(run.get("episodes", 200), 200),
            "validations": 5,
        }

    def _wrong(self, what: str) -> UserError:
        return UserError(f"{self._flag} {what}.")

    def _check_source(self, count: int) -> None:
        source = self._source
        if not (callable(getattr(source, "sample", None)) and hasattr(source, "domains")):
            raise self._wrong(
                f"gave a {type(source).__name__}. Expected a TaskSource: an object with `domains` "
                "and `sample(split, indices)`"
            )
        names = source.domains
        is_valid = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        if not (is_valid and 0 < len(names) == len(set(names))):
            raise self._wrong(f"has domains={names!r}. Expected a tuple of different names")
        if count > 1:
            raise self._wrong("cannot be mixed with other datasets. Mix them within the source")

    def _sample(self, split: str, indices: np.ndarray) -> Task:
        task = self._source.sample(split, indices)
        if not (isinstance(task, Task) and all(isinstance(b, Batch | Padded) for b in task)):
            raise self._wrong(
                f"sampled a {type(task).__name__}. Expected tsa_jax.Task(support, query), each a "
                "tsa_jax.Batch(inputs, targets)"
            )
        for name, batch in task._asdict().items():
            leaves = jax.tree.leaves(batch)
            if not all(_is_array(x) and np.dtype(x.dtype).kind in "biufV" for x in leaves):
                raise self._wrong(f"sampled a {name} that is not all arrays of numbers")
            fronts = {x.shape[:2] for x in jax.tree.leaves((*batch[:2], batch.mask))}
            if len(fronts) != 1 or len(front := fronts.pop()) < 2 or front[0] != len(indices):
                raise self._wrong(
                    f"sampled {len(indices)} tasks whose {name} has the shapes "
                    f"{[x.shape for x in leaves]}. Expected each to start with (tasks, rows)"
                )
            if not all(np.isfinite(x).all() for x in _unpadded(batch, batch[:2])):
                raise self._wrong(f"sampled a {split} task whose {name} holds NaN or infinity")
        return jax.tree.map(np.asarray, task)

    def _check_tasks(self) -> None:
        train, again = self.first_tasks["train"], self._sample("train", np.array([3, 1]))
        for other in (again, self.first_tasks["val"], self.first_tasks["test"]):
            ours, theirs = (jax.tree.map(lambda x: x.shape[2:], t) for t in (train, other))
            rows = other is not again or list(map(_rows, train)) == list(map(_rows, other))
            if ours != theirs or not rows:
                raise self._wrong(
                    "sampled tasks of different shapes. Pad them to one shape with tsa_jax.Padded"
                )
        if _digest(again) != _digest(jax.tree.map(lambda x: x[[3, 1]], train)):
            notice(
                f"{self._flag} gives other tasks when it is asked again, so its runs will not "
                "repeat or resume, and a control is not paired. Draw a task from its split and "
                "index."
            )

    def _count_outputs(self, trained: Record | None) -> int:
        declared, targets = getattr(self._source, "outputs", None), self._one.targets
        if not _is_array(targets):
            return declared or sum(int(np.prod(x.shape[1:])) for x in jax.tree.leaves(targets))
        if not self.classify or targets.dtype.kind not in "biu":
            return declared or (targets.shape[-1] if targets.ndim > 1 else 1)
        batches = [batch for task in self.first_tasks.values() for batch in task]
        labels = np.concatenate([_unpadded(batch, batch.targets)[0].ravel() for batch in batches])
        if batches[0].classes is not None:
            declared = declared or batches[0].classes.shape[1]
        count = declared or max(
            2, int(labels.max()) + 1, trained["notes"]["outputs"] if trained else 0
        )
        if labels.min() < 0 or labels.max() >= count:
            raise self._wrong(
                f"has labels from {labels.min()} to {labels.max()}. Expected 0 to {count - 1}; "
                "mark padding with tsa_jax.Padded, or set `classify = False` on the source"
            )
        return count


def _problem(config: Config, notes: Record, support: PyTree) -> Problem:
    if notes["classify"]:
        title, ways = f"{config.ways}-way {config.shots}-shot", notes["outputs"]
        return Problem(title, support, ways, True, cross_entropy, accuracy, "accuracy", True)
    title, error = f"{config.shots}-shot regression", _squared_error
    return Problem(title, support, notes["outputs"], False, error, error, "mse", False)


def _squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Targets `[rows]` stand for one output."""
    column = outputs.shape == (*targets.shape, 1)
    return mean_squared_error(outputs[..., 0] if column else outputs, targets)


def _holds_classes(batch: Any) -> bool:
    """Whether the targets are integers, or one-hot."""
    if not _is_array(batch.targets) or batch.targets.dtype.kind in "biu":
        return _is_array(batch.targets)
    (rows,) = _unpadded(batch, batch.targets)
    wide = rows.ndim == 2 and rows.shape[1] > 1
    return bool(wide and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all())


def _unpadded(batch: Any, part: PyTree) -> list[np.ndarray]:
    """The rows of a stack of batches that are not padding, for each array of `part`."""
    leaves = [np.asarray(x) for x in jax.tree.leaves(part)]
    mask = (
        np.ones(leaves[0].shape[:2], bool) if batch.mask is None else np.asarray(batch.mask, bool)
    )
    return [x[mask] for x in leaves]


def _rows(batch: Any) -> int:
    return int(jax.tree.leaves(batch.inputs)[0].shape[1])


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array)


def _shape(array: np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))


def _digest(tree: PyTree) -> str:
    return hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(tree))).hexdigest()[:16]


def _encode(tree: PyTree) -> Any:
    """The shapes of plain containers of arrays, as JSON. Other containers raise `TypeError`."""
    if tree is None or _is_array(tree):
        return None if tree is None else ["array", list(tree.shape), _shape(tree).dtype.name]
    if type(tree) not in (dict, list, tuple):
        raise TypeError(type(tree))
    if isinstance(tree, dict):
        return ["dict", [[key, _encode(value)] for key, value in tree.items()]]
    return [type(tree).__name__, [_encode(value) for value in tree]]


def _decode(node: Any) -> PyTree:
    if node is None or node[0] == "array":
        return node and jax.ShapeDtypeStruct(tuple(node[1]), np.dtype(node[2]))
    if node[0] == "dict":
        return {key: _decode(value) for key, value in node[1]}
    return (list if node[0] == "list" else tuple)(map(_decode, node[1]))
