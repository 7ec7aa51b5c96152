"""What a run needs to know about a kind of task. Nothing else asks which kind it has."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from tsa_jax.core.settings import Setting, Settings
from tsa_jax.core.types import LossFn, PyTree, Task, TaskSource
from tsa_jax.data.images.dataset import ImageDataset

SPLITS = ("train", "val", "test")
Record = dict[str, Any]


class Problem(NamedTuple):
    """What a model is asked to do. A stored model has one without its data.

    Attributes:
        title: Such as `5-way 1-shot`.
        support: One support set, whose arrays are `jax.ShapeDtypeStruct`s.
        outputs: The width of the network's last layer.
        classify: Whether the outputs are logits.
        loss_fn: What is adapted on and meta-learned.
        metric_fn: What is reported, under the name `metric`.
        maximize: Whether a higher score is better.
    """

    title: str
    support: PyTree
    outputs: int
    classify: bool
    loss_fn: LossFn
    metric_fn: LossFn
    metric: str
    maximize: bool

    def blank_support(self) -> PyTree:
        """A support set of zeros, for working out shapes."""
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.support)


class TaskKind(abc.ABC):
    """A kind of task; an instance is opened data of that kind.

    Attributes:
        name: What stored runs call the kind.
        settings: Its own settings, which become flags.
        draws_classes: Whether a task draws `--ways` classes from a larger set.
        images: Whether its inputs are pictures.
        classify: Whether its targets are classes.
        method, network: The default `--method` and `--network`.
        facts: Settings that the data decide.
        labelled: Images in classes, if a warm start can train on some.
        first_tasks: The first few tasks of each split, if the user's code draws them.
    """

    name: ClassVar[str]
    settings: ClassVar[tuple[Setting, ...]] = ()
    draws_classes: ClassVar[bool] = False
    images: bool = False
    classify: bool = False
    method: str = "tsa_maml"
    network: str = "mlp"
    facts: Record
    labelled: tuple[ImageDataset, ...] = ()
    first_tasks: Mapping[str, Task] = {}

    @abc.abstractmethod
    def __init__(self, dataset: Sequence[Any], given: Settings, trained: Record | None) -> None:
        """Opens the data.

        Args:
            dataset: The names, paths or objects of `--dataset`.
            given: The settings given, always with `data_dir` and `seed`.
            trained: When a trained model is scored, its `config` and this kind's `notes`.
        """

    @classmethod
    @abc.abstractmethod
    def claims(cls, dataset: Sequence[Any], given: Mapping[str, Any]) -> bool:
        """Whether `dataset` is of this kind. No data is read."""

    @classmethod
    @abc.abstractmethod
    def restore(cls, config: Settings, notes: Record) -> Problem | None:
        """The problem, from what a model stores; None if that takes the user's code."""

    @abc.abstractmethod
    def tasks(self, config: Settings, splits: Sequence[str] = SPLITS) -> TaskSource:
        """The run's tasks, after checking that each of `splits` can supply them."""

    @abc.abstractmethod
    def episode_facts(self, config: Settings, split: str) -> list[Any]:
        """What decides the episodes of a split, as JSON."""

    def notes(self) -> Record:
        """What `restore` needs besides the settings, as JSON."""
        return {}

    def problem(self, config: Settings) -> Problem:
        problem = self.restore(config, self.notes())
        assert problem is not None
        return problem

    def records(self) -> list[Record]:
        """For each dataset its `name` and `fingerprint`, and what `refuse_seen` needs."""
        return []

    def refuse_seen(self, records: list[Record], splits: Sequence[str]) -> None:
        """Refuses `splits` if they hold what a model with these `records` was trained on."""
        return None

    def check_splits(self) -> None:
        """Refuses to begin a run whose test tasks are also in another split."""
        return None

    def shots(self, given: Settings) -> int:
        """The default `--shots`."""
        return 5

    def paper(self, run: Settings) -> Record:
        """MAML's defaults on this data. `run` is what a method's presets are shown."""
        return {}

    def quick(self, run: Settings) -> Record:
        """What `preset="fast"` changes in those."""
        return {}

    def fit(self, defaults: Record, run: Settings) -> Record:
        """The last word on the defaults, after the method's presets."""
        return defaults
