"""The phases of a run. Each takes the parameters of the one before, and leaves one file."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tsa_jax.core import parallel, rehearsal
from tsa_jax.core.config import AUTO, Config
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Clustered, Learner, PyTree
from tsa_jax.io import workdir as files
from tsa_jax.io.checkpoints import Checkpoints
from tsa_jax.io.files import remove_tree
from tsa_jax.io.results import Record
from tsa_jax.kinds.kind import TaskKind
from tsa_jax.models import grafting
from tsa_jax.pipeline import reuse, rounds, sharing, trained
from tsa_jax.pipeline.plan import Plan
from tsa_jax.training import loop, optimizers, supervised
from tsa_jax.training.cluster_pass import Clustering, cluster_tasks
from tsa_jax.training.evaluation import Evaluation, evaluate
from tsa_jax.training.pruning import prune_clusters
from tsa_jax.training.updates import Update, cluster_update, meta_update

_MAPPED_TASKS = 1500
_PRUNED_FROM = 12  # Clusters that `--clusters=auto --prune` begins with.
_log = logging.getLogger(__name__)


class Run(NamedTuple):
    """What every phase is given. `about` is stored with each file."""

    plan: Plan
    data: TaskKind
    tasks: Any
    directory: files.Workdir
    about: Record


class Phase(NamedTuple):
    """The file that a phase leaves, and `make(run, params) -> params`."""

    file: str
    make: Callable[[Run, PyTree], PyTree]


def first_phases(config: Config, prefix: str = "") -> list[Phase]:
    """From nothing to the single initialization θ*.

    Args:
        prefix: What starts the names of the files and phases, for a control that has its own.
    """
    if config.init_from:
        return [Phase(files.FIRST_PHASE, _borrow_first_phase)]
    warm = Phase(prefix + files.WARM_START, functools.partial(_warm_start, prefix))
    meta = Phase(prefix + files.FIRST_PHASE, functools.partial(_meta_train, prefix))
    return [warm, meta] if config.warm_steps > 0 else [meta]


def later_phases(config: Config, control: bool) -> list[Phase]:
    """From θ* to TSA's model; or, with every task in one cluster, to its control."""
    return from_starts(config, "control") if control else [CLUSTER, *from_starts(config, "tsa")]


def from_starts(config: Config, name: str) -> list[Phase]:
    """The phases after clustering, of `"tsa"` or of the control of this name."""
    warm = Phase(files.of_phase(f"{name}_warm"), functools.partial(_warm_clusters, name))
    last = Phase(files.of_phase(name), functools.partial(_train_on, name))
    return [*[warm] * (config.cluster_warm_steps > 0), last]


def copies(params: Clustered) -> Clustered:
    """As many clusters, each of which starts at θ*."""
    stack = jax.tree.map(lambda x: np.stack([x] * len(params.centroids)), params.reference)
    return params._replace(initializations=stack)


def through(run: Run, phases: Sequence[Phase], start: PyTree = None) -> PyTree:
    """The last phase's parameters. Work begins after the latest phase whose file is there."""
    if not phases:
        return start
    *earlier, last = phases
    warm = last.file.endswith(files.WARM_START)
    if stored := run.directory.read_model(last.file):
        like = _warm_shapes(run) if warm else run.plan.shapes(stored.kind == "clustered")
        return trained.restore(stored, like, run.directory.path / last.file)
    with rehearsal.phase(last.file):
        params = last.make(run, through(run, earlier, start))
    run.directory.write_model(last.file, trained.as_stored(params, run.about, warm))
    return params


def _warm_start(prefix: str, run: Run, _: None) -> PyTree:
    config, directory, phase = run.plan.config, run.directory, f"{prefix}warm_start"
    if config.warm_from:
        like = _warm_shapes(run)
        return reuse.borrow(config.warm_from, files.WARM_START, like, run.data, directory)
    checkpoints = directory.checkpoints(phase)
    warm = supervised.warm_start(
        run.plan.network,
        run.data.labelled,
        steps=config.warm_steps,
        checkpoints=checkpoints,
        log=directory.logger(phase),
        label=phase.replace("_", " ").capitalize(),
        **supervised.options(config),
    )
    notes = checkpoints.notes()
    directory.note_seconds(phase, notes.get("seconds", 0.0), [notes])
    return warm


def _borrow_first_phase(run: Run, _: None) -> PyTree:
    config, like = run.plan.config, run.plan.shapes()
    params = reuse.borrow(config.init_from, files.FIRST_PHASE, like, run.data, run.directory)
    return _train_first(run, params) if config.more_steps else params


def _meta_train(prefix: str, run: Run, warm: PyTree) -> PyTree:
    config, base = run.plan.config, run.plan.base
    params = loop.initialize(base, run.tasks, seed=config.seed)
    return _train_first(run, params if warm is None else grafting.graft(params, warm), prefix)


def _train_first(run: Run, params: PyTree, prefix: str = "") -> PyTree:
    config, base = run.plan.config, run.plan.base
    update = _single_update(run.plan, config.outer_lr)
    title = prefix.replace("_", " ") + config.label.removeprefix("tsa_")
    return _train(run, f"{prefix}meta", title, update, base, params)


def _cluster(run: Run, start: PyTree) -> Clustered:
    config, began = run.plan.config, time.monotonic()
    most = min(_PRUNED_FROM, config.cluster_tasks) if config.prune else AUTO
    found = cluster_tasks(
        run.plan.averaged_learner(),
        start,
        run.tasks,
        run.plan.signature(),
        clusters=most if config.clusters == AUTO else config.clusters,
        count=config.cluster_tasks,
        seed=config.seed,
        task_chunk=config.task_chunk,
        directory=run.directory.path / "checkpoints" / "clustering",
        label="Clustering",
    )
    record = _describe(found, run.tasks.domains)
    run.directory.write(files.CLUSTERING, {"clustering": record, "labels": found.labels.tolist()})
    run.directory.note_seconds("clustering", time.monotonic() - began)
    if config.clusters == AUTO:
        _log.info("Using %d cluster%s.", record["clusters"], "s" * (record["clusters"] > 1))
    return (
        copies(found.params) if config.routing == "random" else sharing.tied(run.plan, found.params)
    )


CLUSTER = Phase(files.CLUSTER_STARTS, _cluster)


def _warm_clusters(name: str, run: Run, starts: PyTree) -> PyTree:
    config, directory = run.plan.config, run.directory
    clustered, phase, title = isinstance(starts, Clustered), f"{name}_warm", _title(config, name)
    labels = np.zeros(config.cluster_tasks, int)
    if clustered and config.routing == "random":
        labels = np.random.default_rng(config.seed).permutation(len(labels)) % len(starts.centroids)
    elif clustered:
        labels = cluster_labels(directory)
    if clustered and config.warm_together:
        return rounds.warm_in_rounds(
            run.plan,
            run.tasks,
            starts,
            labels,
            validate=lambda params: _validation(run, run.plan.learner_for(params), params),
            directory=directory,
            phase=phase,
            label=f"Warming {title}",
        )

    def checkpoints(cluster: int) -> Checkpoints:
        return directory.checkpoints(f"{phase}_{cluster}")

    stack = supervised.warm_clusters(
        run.plan.network,
        starts.initializations if clustered else jax.tree.map(lambda x: x[None], starts),
        run.tasks,
        labels,
        steps=config.cluster_warm_steps,
        checkpoints=checkpoints,
        log=directory.logger(phase),
        label=f"Warming {title}",
        **supervised.options(config),
    )
    notes = [checkpoints(int(cluster)).notes() for cluster in np.unique(labels)]
    directory.note_seconds(phase, sum(note.get("seconds", 0.0) for note in notes), notes)
    if clustered:
        return starts._replace(initializations=stack)
    return jax.tree.map(lambda x: x[0], stack)


def _train_on(name: str, run: Run, starts: PyTree) -> PyTree:
    """The last phase. TSA and its control differ in the update alone."""
    plan, config, title = run.plan, run.plan.config, _title(run.plan.config, name)
    if not isinstance(starts, Clustered):
        update = _single_update(plan, config.cluster_lr)
        return _train(run, name, title, update, plan.base, starts)
    if parallel.is_leader():  # The clustering is safely stored, so its signatures can go.
        remove_tree(run.directory.path / "checkpoints" / "clustering")
    gather = config.gather if len(starts.centroids) > 1 else 1
    optimizer = optimizers.optimizer(config, config.cluster_lr)
    options: Record = {"gather": gather, "task_chunk": config.task_chunk}
    options["shared"] = sharing.shared_arrays(plan)
    update = plan.once(
        ("clusters", gather), lambda: cluster_update(plan.base, plan.route(), optimizer, **options)
    )
    best = _train(run, name, title, update, plan.learner_for(starts), starts)
    if config.fall_back and validates_better(run, best.reference, best):
        stack = jax.tree.map(lambda x: np.asarray(x)[None], best.reference)
        return Clustered(stack, best.reference, np.mean(best.centroids, 0, keepdims=True))
    if not config.prune:
        return best
    return prune_clusters(
        plan.base,
        plan.route(),
        best,
        run.tasks,
        plan.problem.metric_fn,
        maximize=plan.problem.maximize,
        episodes=config.val_episodes,
        seed=config.seed,
        task_chunk=config.task_chunk,
    )


def validates_better(run: Run, start: PyTree, trained_on: PyTree) -> bool:
    """Whether θ* beats what was trained from it, as where that learned few tasks by heart."""
    before, after = (_validation(run, run.plan.learner_for(x), x).mean for x in (start, trained_on))
    return before > after if run.plan.problem.maximize else before < after


def _validation(run: Run, learner: Learner, params: PyTree) -> Evaluation:
    config = run.plan.config
    return evaluate(
        learner,
        params,
        run.tasks,
        run.plan.problem.metric_fn,
        split="val",
        episodes=config.val_episodes,
        seed=config.seed,
        task_chunk=config.task_chunk,
    )


def _single_update(plan: Plan, rate: float) -> Update:
    optimizer, chunk = optimizers.optimizer(plan.config, rate), plan.config.task_chunk
    return plan.once(("single", rate), lambda: meta_update(plan.base, optimizer, task_chunk=chunk))


def _train(
    run: Run, phase: str, name: str, update: Update, learner: Learner, params: PyTree
) -> PyTree:
    config, problem, first = run.plan.config, run.plan.problem, phase.endswith("meta")
    steps = (config.more_steps or config.steps) if first else config.cluster_steps
    before = config.steps - steps if first else 0  # Steps of this phase that another run took.
    pretrained = run.plan.network.pretrained
    apart = pretrained or (config.stop_each and not config.shared_blocks)
    if steps == 0:
        return params

    def validate(candidate: PyTree) -> float | np.ndarray:
        found = _validation(run, learner, candidate)
        if found.clusters is None or not apart:
            return found.mean
        parts = np.bincount(found.clusters, found.per_episode, len(candidate.centroids))
        return parts / len(found.clusters)  # Each cluster is stopped on its own.

    checkpoints, log = run.directory.checkpoints(phase), run.directory.logger(phase)
    spent = (run.directory.read(files.SECONDS) or {}).get("seconds", {}).get(phase, 0.0)
    best = loop.train(
        update,
        params,
        run.tasks,
        steps=steps,
        meta_batch=config.meta_batch,
        schedule=optimizers.schedule(config.schedule if first else "cosine", steps),
        first_task=(before if first else config.steps) * config.meta_batch,
        seed=config.seed,
        validate=validate,
        maximize=problem.maximize,
        validations=config.validations,
        validate_start=not first or config.warm_steps > 0 or before > 0 or pretrained,
        checkpoints=checkpoints,
        log=lambda step, values: log(before + step, values),
        label=f"Training {name}",
    )
    notes = checkpoints.notes()
    run.directory.note_seconds(phase, spent * (before > 0) + notes.get("seconds", 0.0), [notes])
    return best


def _title(config: Config, name: str) -> str:
    return config.label if name == "tsa" else name.replace("_", " ")


def _warm_shapes(run: Run) -> PyTree:
    return supervised.shapes(run.plan.network, run.plan.problem.support)


def cluster_labels(directory: files.Workdir) -> np.ndarray:
    """The cluster of each of the first training tasks."""
    labels = (directory.read(files.CLUSTERING) or {}).get("labels")
    if labels is None:
        raise UserError(
            f"{directory.path / files.CLUSTERING} is missing. Delete {files.CLUSTER_STARTS} "
            "beside it, and the tasks will be clustered again."
        )
    return np.array(labels)


def _describe(found: Clustering, domains: Sequence[str]) -> Record:
    count, shown = len(found.params.centroids), range(min(_MAPPED_TASKS, len(found.labels)))
    return {
        "clusters": count,
        "sizes": np.bincount(found.labels, minlength=count).tolist(),
        "groups": found.groups,
        "grouped": found.groups > 1,
        "separation": found.separation,
        "map": {
            "xy": [[float(f"{x:.4g}") for x in found.coordinates[i]] for i in shown],
            "cluster": [int(found.labels[i]) for i in shown],
            "domain": [domains[i % len(domains)] for i in shown],
        },
    }
