"""The phases of a run over a frozen network: the usual ones, with adapters fitted in closed form
where a network would be warmed, and each given its scope at the end."""

import functools
import logging
import math

import jax
import numpy as np

from tsa_jax.core import parallel, rehearsal
from tsa_jax.core.types import Clustered, PyTree
from tsa_jax.io import workdir as files
from tsa_jax.kinds.kind import SPLITS
from tsa_jax.learners.fallback import EVERYWHERE, GatedParams, OodGate
from tsa_jax.models import adapter, grafting
from tsa_jax.models.pretrained.features import outline
from tsa_jax.pipeline import phases
from tsa_jax.pipeline.phases import Phase, Run
from tsa_jax.pipeline.pretrained import adapter_usage
from tsa_jax.training import loop
from tsa_jax.training.evaluation import estimate, evaluate

_MARGIN = 1.25  # A task is far beyond this many times the farthest validation task's distance.
_LEAST_REACH = 0.1  # A few validation tasks may all lie close by chance.
_log = logging.getLogger(__name__)


def train(run: Run) -> tuple[PyTree, PyTree]:
    """The model's parameters, and its control's or None."""
    config, (first,) = run.plan.config, phases.first_phases(run.plan.config)
    if not config.init_from:
        first = first._replace(make=functools.partial(_begin, first))
    start = phases.through(run, [first])
    if not config.clustered:
        return phases.through(run, [Phase(files.MODEL, _settle)], start), None
    clustering, last = phases.later_phases(config, control=False)
    params = phases.through(
        run, [clustering, Phase(files.CLUSTER_WARM, _refit), _settled(last)], start
    )
    if not config.control:
        return params, None
    if len(params.centroids) == 1:
        same = Phase(files.CONTROL, lambda run, params: params.initialization(0))
        return params, phases.through(run, [same], params)
    (last,) = phases.later_phases(config, control=True)
    later = [Phase(files.CONTROL_WARM, _widen), _settled(last)]
    return params, phases.through(_for_control(run, len(params.centroids)), later, start)


def _settled(phase: Phase) -> Phase:
    return Phase(phase.file, lambda run, params: _settle(run, phase.make(run, params)))


def _for_control(run: Run, clusters: int) -> Run:
    """The run whose one adapter has at least the parameters of this many of `run`'s."""
    plan, rank = run.plan, run.plan.config.adapter_rank
    one, wider = (adapter_usage.size(plan.of_rank(r).shapes()) for r in (rank, rank + 1))
    plan = plan.of_rank(rank + math.ceil((clusters - 1) * one / (wider - one)))
    return run._replace(plan=plan, about=run.about | {"config": plan.config.to_dict()})


def _begin(meta_training: Phase, run: Run, _: None) -> GatedParams:
    for split in SPLITS:
        run.tasks.features(split)
    run.directory.note_seconds("embedding", run.tasks.seconds)
    return meta_training.make(run, {"weights": _whitening(run, _classes(run)[0])})


def _refit(run: Run, starts: Clustered) -> Clustered:
    if rehearsal.active():  # This is work for the host alone, and changes no shape.
        return starts
    each = _classes(run, len(starts.centroids))
    fitted = [
        grafting.insert(starts.initialization(i), _whitening(run, classes))
        for i, classes in enumerate(each)
    ]
    return starts._replace(initializations=jax.tree.map(lambda *x: np.stack(x), *fitted))


def _widen(run: Run, start: GatedParams) -> GatedParams:
    wide = loop.initialize(run.plan.base, run.tasks, seed=run.plan.config.seed)
    wide = jax.tree.map(lambda new, old: old if new.shape == old.shape else new, wide, start)
    return grafting.insert(wide, _whitening(run, _classes(run)[0]))


def _whitening(run: Run, classes: adapter.Classes) -> PyTree:
    features, rank = run.tasks.features("train"), run.plan.config.adapter_rank
    return parallel.from_leader(lambda: adapter.whitening(features, classes, rank))


def _classes(run: Run, clusters: int = 1) -> list[adapter.Classes]:
    """Each cluster's training classes, by how often its tasks have them."""
    count, sizes = run.plan.config.cluster_tasks, run.tasks.counts("train")
    labels = phases.cluster_labels(run.directory) if clusters > 1 else np.zeros(count, int)
    drawn = run.tasks.classes("train", np.arange(count))
    found: list[adapter.Classes] = []
    rows = [slice(end - size, end) for end, size in zip(np.cumsum(sizes), sizes, strict=True)]
    for cluster in range(clusters):
        theirs = drawn[labels == cluster] if cluster in labels else drawn
        numbers, times = np.unique(theirs[theirs >= 0], return_counts=True)
        found.append([(rows[i], n / times.sum()) for i, n in zip(numbers, times, strict=True)])
    return found


def _settle(run: Run, params: PyTree) -> PyTree:
    """Gives each adapter its scope. It is used only if it clearly won on its validation tasks."""
    plan, config, clustered = run.plan, run.plan.config, isinstance(params, Clustered)
    each = _classes(run, len(params.centroids) if clustered else 1)

    def within(scopes: list[OodGate]) -> PyTree:
        if not clustered:
            return params._replace(scope=scopes[0])
        stack = jax.tree.map(lambda *x: np.stack(x), *scopes)
        return params._replace(initializations=params.initializations._replace(scope=stack))

    outlines = np.asarray(jax.jit(outline)(run.tasks.features("train")))
    scopes = [_everywhere(outlines, classes) for classes in each]
    where = {"episodes": config.val_episodes, "seed": config.seed, "task_chunk": config.task_chunk}
    model = plan.learner_for(params), within(scopes)
    ours = evaluate(*model, run.tasks, plan.problem.metric_fn, split="val", **where).per_episode
    found = adapter_usage.survey(plan, model[1], run.tasks, "val", config.val_episodes)
    for i, scope in enumerate(scopes):
        routed, name = found.clusters == i, f"Cluster {i}" if clustered else "The single adapter"
        if not routed.any():
            scopes[i] = scope._replace(active=np.float32(0))
            _log.info("%s met no validation task, so it keeps the network unchanged.", name)
            continue
        gain, ci95 = estimate(ours[routed] - found.frozen[routed])
        reach = np.float32(max(_MARGIN * found.distances[routed].max(), _LEAST_REACH))
        scopes[i] = scope._replace(reach=reach, active=np.float32(gain > ci95))
        _log.info(
            f"{name} gains {100 * gain:+.1f} ± {100 * ci95:.1f} points over the frozen network on "
            f"{routed.sum()} validation tasks{', so it is not used' * (not gain > ci95)}."
        )
    return within(scopes)


def _everywhere(outlines: np.ndarray, classes: adapter.Classes) -> OodGate:
    """A scope that measures distance from these classes, and finds nothing far."""
    moments = np.zeros((2, outlines.shape[1]))
    for rows, share in classes:
        x = outlines[rows].astype(np.float64)
        moments += share * np.stack([x.mean(0), (x * x).mean(0)])
    mean, square = moments
    variance = square - mean**2
    variance = np.maximum(variance, 1e-4 * variance.mean() + 1e-12)  # A ReLU may never fire.
    return OodGate(*map(np.float32, (mean, variance, EVERYWHERE, 1)))
