"""The parts of a run that depend on whether its network is trained from scratch or pretrained.

`Recipe` is for a network that is trained from scratch: supervised training comes before each phase
of meta-training. `pretrained/adapter_recipe.py` overrides it for adapters on a frozen network.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

import jax
import numpy as np

from tsa_jax.core.config import Config
from tsa_jax.core.errors import UserError
from tsa_jax.core.parallel import Call
from tsa_jax.core.types import Clustered, Learner, PyTree, TaskSource
from tsa_jax.io import migrations, workdir
from tsa_jax.io.results import Record
from tsa_jax.kinds.kind import Contender, TaskKind
from tsa_jax.pipeline.phase import Phase, Run, warm_shapes
from tsa_jax.training import supervised
from tsa_jax.training.inference import Answer

if TYPE_CHECKING:
    from tsa_jax.pipeline.plan import Plan

_MAP_VALUES = 2**26  # In the first block's output for a batch. A gradient holds several such maps.


class Recipe:
    """How a network is trained from scratch.

    Attributes:
        settings: The group of settings that only this recipe reads, if there is one.
        starts_trained: Whether even the initial parameters are worth validating.
        stops_each_cluster: Whether each cluster is kept at its own best validation step.
    """

    settings: ClassVar[type | None] = None
    starts_trained: ClassVar[bool] = False
    stops_each_cluster: ClassVar[bool] = False

    def task_kind(self, kind: type[TaskKind]) -> type[TaskKind]:
        """The kind that gives this network its inputs, for data of the kind `kind`."""
        return kind

    def wrap(self, learner: Learner, plan: "Plan") -> Learner:
        """The learner that is trained and scored, given the method's own."""
        return learner

    def conflicts(self, plan: "Plan", data: TaskKind) -> list[tuple[bool, str]]:
        """Ways in which the settings could be wrong for this network, each with its message."""
        config = plan.config
        return [
            (
                config.signature == "features" or bool(config.weights),
                "--signature=features and --weights need a pretrained --network, such as "
                "dinov2_small.",
            ),
            (
                config.control
                and "wide" in config.controls
                and _size(_widened(plan, 2.0)) == _size(plan),
                "--controls=wide raises --filters or --hidden, and this network takes neither. "
                "Train a larger one in a run of its own, and compare them with `tsa-jax report`.",
            ),
        ]

    # Phases.

    def warm_start(self, config: Config, prefix: str) -> list[Phase]:
        """The phases before meta-training, which end with something that `graft` takes.

        Args:
            prefix: What their names start with, for a control that has first phases of its own.
        """
        if not config.warm_steps:
            return []
        name, file = f"{prefix}warm_start", prefix + workdir.WARM_START
        if config.warm_from:
            return [Phase(name, _borrow_warm_start, file)]
        train = functools.partial(_warm_start, name)
        return [Phase(name, train, file, config.warm_steps, _warm_start_calls)]

    def warm_clusters(
        self, config: Config, name: str, *, is_clustered: bool, share_weights: bool
    ) -> list[Phase]:
        """The phases between clustering and the meta-training of TSA, or of the control `name`."""
        if not config.cluster_warm_steps:
            return []
        phase, is_one_network = f"{name}_warm", share_weights or not is_clustered

        def calls(run: Run, clusters: int) -> list[Call]:
            labels = np.arange(config.cluster_tasks) % (clusters if is_clustered else 1)
            network, options = run.plan.network, _options(config)
            return supervised.warm_clusters_calls(
                network, run.tasks, labels, is_one_network, options
            )

        train = functools.partial(_warm_clusters, name, is_one_network)
        return [Phase(phase, train, workdir.of_phase(phase), config.cluster_warm_steps, calls)]

    def finish(self, config: Config, last: Phase, *, is_clustered: bool) -> list[Phase]:
        """A model's or a control's `last` phase of meta-training, and any that must follow it."""
        return [last]

    def trial_tasks(self, data: TaskKind, tasks: TaskSource, config: Config) -> TaskSource:
        """Tasks shaped as `tasks` are, for checks and timing, that need no long preparation."""
        return tasks

    def preparation_seconds(self, run: Run) -> dict[str, float]:
        """How long that preparation should take, by the name of its phase."""
        return {}

    # Controls and baselines.

    def control_kinds(self, config: Config) -> list[str]:
        """The different controls that these settings ask for."""
        # With no statistics to store and no supervised batches, those two are the same model.
        are_alike = not (config.stores_statistics or config.cluster_warm_steps)
        kinds = ("single" if are_alike and kind == "shared" else kind for kind in config.controls)
        return list(dict.fromkeys(kinds))

    def widened(self, plan: "Plan", clusters: int) -> tuple["Plan", bool]:
        """The plan of the narrowest network that has the parameters of so many clusters.

        Returns:
            That plan, and whether it must go through the first phases itself.
        """
        wanted = clusters * _size(plan)
        widest = int(np.max(getattr(plan.config, plan.network.architecture.width), initial=1))
        factors = [width / widest for width in range(widest, 2 * clusters * widest)]
        at = bisect.bisect_left(
            factors, wanted, hi=len(factors) - 1, key=lambda x: _size(_widened(plan, x))
        )
        # A reused run's weights have the other width. Its steps are counted in this run's settings.
        config = _widened(plan, factors[at]).config
        config = dataclasses.replace(config, init_from="", warm_from="", more_steps=0)
        return plan.rebuilt(config), True

    def baselines(self) -> dict[str, Contender]:
        """Untrained models that are scored on the same episodes."""
        return {}

    def describe(
        self, contenders: Mapping[str, Contender], tasks: TaskSource, config: Config, split: str
    ) -> Record:
        """Further keys for the results."""
        return {}

    # Predicting.

    def block_size(self, config: Config) -> int:
        """How many images go through the network at once. It is the same on every machine."""
        room = 4 if config.frozen_blocks else 1  # Blocks that do not adapt keep no activations.
        return max(4, room * _MAP_VALUES // (config.image_size**2 * config.filters))

    def fallback_reason(self, found: Answer) -> str | None:
        """If something other than the trained model gave this answer, a sentence that says why."""
        return None

    def without_fallback(self, params: PyTree) -> PyTree:
        """Parameters with which the trained model answers every task."""
        return params


def cluster_labels(directory: workdir.Workdir) -> np.ndarray:
    """The cluster of each of the first training tasks."""
    labels = (directory.read(workdir.CLUSTERING) or {}).get("labels")
    if labels is None:
        raise UserError(
            f"{directory.path / workdir.CLUSTERING} is missing. Delete {workdir.CLUSTER_STARTS} "
            "beside it, and the tasks will be clustered again."
        )
    return np.array(labels)


def title_of(config: Config, name: str) -> str:
    """What progress bars call the run's model, or the control of this name."""
    return config.label if name in ("tsa", "model") else name.replace("_", " ")


def _options(config: Config) -> supervised.Options:
    rates = config.warm_lr, config.warm_muon
    return supervised.Options(config.warm_batch, *rates, config.seed, config.task_chunk)


def _warm_start(name: str, run: Run, _: None) -> PyTree:
    config = run.plan.config
    with run.directory.training(name) as outputs:
        return supervised.warm_start(
            run.plan.network,
            run.data.labelled,
            steps=config.warm_steps,
            label=name.replace("_", " ").capitalize(),
            **_options(config)._asdict(),
            **outputs,
        )


def _warm_start_calls(run: Run, clusters: int) -> list[Call]:
    options = _options(run.plan.config)
    return supervised.warm_start_calls(run.plan.network, run.data.labelled, options)


def _borrow_warm_start(run: Run, _: None) -> PyTree:
    return run.borrow(run.plan.config.warm_from, workdir.WARM_START, warm_shapes(run))


def _warm_clusters(name: str, share_weights: bool, run: Run, starts: PyTree) -> PyTree:
    config, is_clustered = run.plan.config, isinstance(starts, Clustered)
    if not is_clustered:
        labels = np.zeros(config.cluster_tasks, int)
    elif config.routing == "random":
        order = np.random.default_rng(config.seed).permutation(config.cluster_tasks)
        labels = order % len(starts.centroids)
    else:
        labels = cluster_labels(run.directory)
    with run.directory.training(f"{name}_warm") as outputs:
        migrations.adopt_supervised_checkpoints(outputs["checkpoints"], is_clustered)
        stack = supervised.warm_clusters(
            run.plan.network,
            starts.initializations if is_clustered else jax.tree.map(lambda x: x[None], starts),
            run.tasks,
            labels,
            steps=config.cluster_warm_steps,
            share_weights=share_weights,
            label=f"Warming {title_of(config, name)}",
            **_options(config)._asdict(),
            **outputs,
        )
    if is_clustered:
        return starts._replace(initializations=stack)
    return jax.tree.map(lambda x: x[0], stack)


def _widened(plan: "Plan", factor: float) -> "Plan":
    name = plan.network.architecture.width
    wider = jax.tree.map(lambda x: math.ceil(round(x * factor, 6)), getattr(plan.config, name))
    return plan.rebuilt(plan.config.updated({name: wider}))


def _size(plan: "Plan") -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(plan.shapes()))
