"""Training adapters on a frozen, pretrained network.

The phases are the usual ones. Where a network from scratch would have supervised training, an
adapter on the frozen features is fitted in closed form. After meta-training come the low-rank
adapters inside the last blocks. At the end each cluster is validated against the frozen network,
and is enabled only for tasks like those on which it won.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from tsa_jax.core import parallel
from tsa_jax.core.config import Config, PretrainedSettings
from tsa_jax.core.losses import mean_over
from tsa_jax.core.parallel import Call
from tsa_jax.core.types import Clustered, Learner, LossFn, PyTree, Task, TaskSource
from tsa_jax.io import workdir
from tsa_jax.io.results import Record
from tsa_jax.kinds.images.image_kind import Images
from tsa_jax.kinds.kind import MODEL, SPLITS, Contender, TaskKind
from tsa_jax.learners import fallback
from tsa_jax.learners.fallback import GatedParams, OodGate
from tsa_jax.learners.frozen_head import frozen_head
from tsa_jax.learners.lora_head import frozen_features, with_lora
from tsa_jax.models import adapter, grafting
from tsa_jax.models.model import as_model
from tsa_jax.models.pretrained.features import image_descriptors
from tsa_jax.pipeline.phase import Phase, Run
from tsa_jax.pipeline.pretrained import lora_phase
from tsa_jax.pipeline.pretrained.cluster_classes import training_classes
from tsa_jax.pipeline.pretrained.feature_kind import ImageFeatures, last_blocks
from tsa_jax.pipeline.recipe import Recipe
from tsa_jax.training import loop
from tsa_jax.training.evaluation import Score, estimate, measure, measuring_calls
from tsa_jax.training.inference import Answer

if TYPE_CHECKING:
    from tsa_jax.pipeline.plan import Plan

# A task is out of distribution beyond this many times the farthest validation task's distance.
_MARGIN = 1.25
_LEAST_THRESHOLD = 0.1  # A few validation tasks may all lie close by chance.
_BLOCK = 2048  # An adapter holds no activations, only a few copies of the features.
_FROZEN = Contender(frozen_head(), {}, "the frozen network")
_WHY_FROZEN = {
    fallback.FAR: "These examples are far from every cluster that the model was trained on",
    fallback.UNCHANGED: "On tasks like this one no adapter did better in validation",
}
_log = logging.getLogger(__name__)


class AdapterRecipe(Recipe):
    """See `Recipe` for what each method is for."""

    settings = PretrainedSettings
    starts_trained = stops_each_cluster = True

    def task_kind(self, kind: type[TaskKind]) -> type[TaskKind]:
        return ImageFeatures if kind is Images else kind

    def wrap(self, learner: Learner, plan: "Plan") -> Learner:
        if (config := plan.config).adapted_blocks:
            blocks = last_blocks(config).model(config.lora_rank)
            learner = with_lora(
                learner, blocks, as_model(adapter.Adapter(None, config.adapter_rank))
            )
        return fallback.with_fallback(learner, _FROZEN.learner)

    def conflicts(self, plan: "Plan", data: TaskKind) -> list[tuple[bool, str]]:
        config, network = plan.config, f"--network={plan.config.network}"
        return [
            (not data.labelled, f"{network} needs an image --dataset."),
            (
                bool(config.warm_steps or config.warm_from or config.frozen),
                f"{network} is trained and frozen already, so it takes no warm start or --frozen.",
            ),
            (
                config.fall_back,
                f"{network} falls back to the frozen network by itself. Leave out --fall_back.",
            ),
            (
                (config.signature, config.routing) != ("features", "centroids"),
                f"{network} routes tasks by their features. Leave out --signature and --routing.",
            ),
            (
                bool(config.signature_size and config.adapted_blocks),
                "--signature_size needs --adapted_blocks=0. Leave it out: the signature is short.",
            ),
            (
                config.control and config.controls not in (("single",), ("wide",)),
                "Over a pretrained network the control is wide. Leave out --controls.",
            ),
        ]

    def warm_start(self, config: Config, prefix: str) -> list[Phase]:
        return [Phase("embedding", _embed_and_fit, calls=_embedding_calls)]

    def warm_clusters(
        self, config: Config, name: str, *, is_clustered: bool, share_weights: bool
    ) -> list[Phase]:
        fit = _fit_each_cluster if is_clustered else _fit_wider
        return [Phase(f"{name}_warm", fit, workdir.of_phase(f"{name}_warm"))]

    def finish(self, config: Config, last: Phase, *, is_clustered: bool) -> list[Phase]:
        phases = [last._replace(file=None)]
        if config.adapted_blocks:
            train = functools.partial(lora_phase.train, last.name)
            calls = functools.partial(lora_phase.calls, is_clustered)
            phases.append(Phase(f"{last.name}_lora", train, None, config.lora_steps, calls))
        gating = functools.partial(_gating_calls, is_clustered)
        return [*phases, Phase(f"{last.name}_gates", _set_gates, last.file, calls=gating)]

    def trial_tasks(self, data: TaskKind, tasks: TaskSource, config: Config) -> TaskSource:
        return data.random_tasks(config) if isinstance(data, ImageFeatures) else tasks

    def preparation_seconds(self, run: Run) -> dict[str, float]:
        assert isinstance(run.data, ImageFeatures)
        return {"embedding": run.data.embedding_seconds(run.tasks)}

    def control_kinds(self, config: Config) -> list[str]:
        return ["wide"]

    def widened(self, plan: "Plan", clusters: int) -> tuple["Plan", bool]:
        config = plan.config

        def of_rank(rank: int) -> "Plan":
            lora_rank = config.lora_rank * (clusters if config.adapted_blocks else 1)
            return plan.rebuilt(dataclasses.replace(config, adapter_rank=rank, lora_rank=lora_rank))

        rank, wanted = config.adapter_rank, clusters * trained_size(plan.shapes())
        one, wider = (trained_size(of_rank(r).shapes()) for r in (rank, rank + 1))
        return of_rank(rank + math.ceil((wanted - one) / (wider - one))), False

    def baselines(self) -> dict[str, Contender]:
        return {"frozen": _FROZEN}

    def describe(
        self, contenders: Mapping[str, Contender], tasks: TaskSource, config: Config, split: str
    ) -> Record:
        """Which adapters are enabled, how each domain's tasks were answered, and the sizes."""
        model, domains = contenders[MODEL], tasks.domains
        count = config.episodes * len(domains)
        options: Record = {"seed": config.seed, "task_chunk": config.task_chunk}
        usage = measure(model.learner, model.params, tasks, _usage, split, count, **options)[0]
        answered = {}
        for i, domain in enumerate(domains):
            counts = np.bincount(usage[i :: len(domains)], minlength=len(fallback.USAGES))
            answered[domain] = dict(
                zip(fallback.USAGES, (counts / counts.sum()).tolist(), strict=True)
            )
        params = model.params
        stack = params.initializations if isinstance(params, Clustered) else params
        record = {"used": (np.atleast_1d(stack.scope.active) > 0).tolist(), "answered": answered}
        record["parameters"] = trained_size(stack)
        if "control" in contenders:
            record["control_parameters"] = trained_size(contenders["control"].params)
        return {"adapters": record}

    def block_size(self, config: Config) -> int:
        return _BLOCK

    def fallback_reason(self, found: Answer) -> str | None:
        why = _WHY_FROZEN.get(fallback.USAGES[int(found.adapted.context.usage)])
        return why and f"{why}, so the frozen network answers."

    def without_fallback(self, params: PyTree) -> PyTree:
        return fallback.without_fallback(params)


def trained_size(params: GatedParams) -> int:
    """How many parameters are trained."""
    return sum(x.size for x in jax.tree.leaves(params.learned))


@dataclasses.dataclass(frozen=True)
class _ScoreAndDistance(Score):
    """Also how far a task is from the training data of the adapter that it was routed to."""

    metric: LossFn

    def __call__(self, found: Answer, task: Task) -> dict[str, PyTree]:
        score = mean_over(self.metric, found.outputs, task.query)
        return {"score": score, "distance": found.adapted.params.scope.distance(task.support)}


def _usage(found: Answer, task: Task) -> jax.Array:
    return found.adapted.context.usage


def _embed_and_fit(run: Run, _: None) -> PyTree:
    for split in SPLITS:
        run.tasks.features(split)
    run.directory.note_seconds("embedding", run.tasks.seconds)
    return {"weights": _whitening(run, training_classes(run)[0])}


def _embedding_calls(run: Run, clusters: int) -> list[Call]:
    assert isinstance(run.data, ImageFeatures)
    return [run.data.embedding_call()]


def _fit_each_cluster(run: Run, starts: Clustered) -> Clustered:
    fitted = [
        grafting.insert(starts.initialization(i), _whitening(run, classes))
        for i, classes in enumerate(training_classes(run, len(starts.centroids)))
    ]
    return starts._replace(initializations=jax.tree.map(lambda *x: np.stack(x), *fitted))


def _fit_wider(run: Run, start: GatedParams) -> GatedParams:
    """An adapter of the control's rank, which keeps those parameters of θ* that fit it."""
    wide = loop.initialize(run.plan.base, run.tasks, seed=run.plan.config.seed)
    wide = jax.tree.map(lambda new, old: old if new.shape == old.shape else new, wide, start)
    return grafting.insert(wide, _whitening(run, training_classes(run)[0]))


def _whitening(run: Run, classes: adapter.Classes) -> PyTree:
    features, rank = frozen_features(run.tasks.features("train")), run.plan.config.adapter_rank
    return parallel.from_leader(lambda: adapter.whitening(features, classes, rank))


def _set_gates(run: Run, params: PyTree) -> PyTree:
    """Enables an adapter only if it beats the frozen network, and sets its OOD threshold."""
    config, is_clustered = run.plan.config, isinstance(params, Clustered)
    summaries = np.asarray(jax.jit(image_descriptors)(run.tasks.features("train")))
    classes = training_classes(run, len(params.centroids) if is_clustered else 1)
    gates = [_open_gate(summaries, theirs) for theirs in classes]

    def on_validation(learner: Learner, params: PyTree, statistic: Score) -> PyTree:
        count = config.val_episodes * len(run.tasks.domains)
        options: Record = {"seed": config.seed, "task_chunk": config.task_chunk}
        return measure(learner, params, run.tasks, statistic, "val", count, **options)

    metric, learner = run.plan.problem.metric_fn, run.plan.learner_for(params)
    ours, clusters = on_validation(learner, _with_gates(params, gates), _ScoreAndDistance(metric))
    frozen = on_validation(_FROZEN.learner, {}, Score(metric))[0]
    gains = np.subtract(ours["score"], frozen["score"], dtype=np.float64)
    for i, gate in enumerate(gates):
        routed = clusters == i if is_clustered else np.ones(len(gains), bool)
        name = f"Cluster {i}" if is_clustered else "The single adapter"
        gates[i] = _calibrated(gate, name, gains[routed], ours["distance"][routed])
    return _with_gates(params, gates)


def _gating_calls(is_clustered: bool, run: Run, clusters: int) -> list[Call]:
    params = run.plan.placeholders(clusters if is_clustered else None)
    plan, metric, chunk = run.plan, run.plan.problem.metric_fn, run.plan.config.task_chunk
    learner, statistic = plan.learner_for(params), _ScoreAndDistance(metric)
    return [
        *measuring_calls(learner, params, run.tasks, statistic, "val", chunk),
        *measuring_calls(_FROZEN.learner, {}, run.tasks, Score(metric), "val", chunk),
    ]


def _open_gate(summaries: np.ndarray, classes: adapter.Classes) -> OodGate:
    """A gate that measures distance from these classes, and lets every task through."""
    moments = np.zeros((2, summaries.shape[1]))
    for rows, share in classes:
        x = summaries[rows].astype(np.float64)
        moments += share * np.stack([x.mean(0), (x * x).mean(0)])
    mean, square = moments
    variance = square - mean**2
    variance = np.maximum(variance, 1e-4 * variance.mean() + 1e-12)  # A ReLU may never fire.
    return OodGate(*map(np.float32, (mean, variance, fallback.EVERYWHERE, 1)))


def _calibrated(gate: OodGate, name: str, gains: np.ndarray, distances: np.ndarray) -> OodGate:
    """The gate, set from the validation tasks that were routed to its adapter."""
    if not len(gains):
        _log.info("%s met no validation task, so it keeps the network unchanged.", name)
        return gate._replace(active=np.float32(0))
    gain, ci95 = estimate(gains)
    verdict = "" if gain > ci95 else ", so it is not used"
    _log.info(
        f"{name} gains {100 * gain:+.1f} ± {100 * ci95:.1f} points over the frozen network on "
        f"{len(gains)} validation tasks{verdict}."
    )
    threshold = np.float32(max(_MARGIN * distances.max(), _LEAST_THRESHOLD))
    return gate._replace(reach=threshold, active=np.float32(gain > ci95))


def _with_gates(params: PyTree, gates: list[OodGate]) -> PyTree:
    if not isinstance(params, Clustered):
        return params._replace(scope=gates[0])
    stack = jax.tree.map(lambda *x: np.stack(x), *gates)
    return params._replace(initializations=params.initializations._replace(scope=stack))
