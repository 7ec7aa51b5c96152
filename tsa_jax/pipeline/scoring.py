"""Scoring a model, and its control on the same episodes, in the shape of `results.json`."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Learner, PyTree, TaskSource
from tsa_jax.data.images import unequal_queries
from tsa_jax.io.results import FORMAT_VERSION, Record
from tsa_jax.kinds.kind import TaskKind
from tsa_jax.pipeline import controls, presets
from tsa_jax.pipeline.plan import Plan
from tsa_jax.pipeline.pretrained import adapter_usage
from tsa_jax.pipeline.protocols import PROTOCOLS
from tsa_jax.pipeline.trained import open_for_scoring
from tsa_jax.pipeline.unused import unused_settings
from tsa_jax.training.coverage import coverage
from tsa_jax.training.evaluation import Evaluation, estimate, evaluate
from tsa_jax.version import VERSION

Contender = tuple[Learner, PyTree]


def score(
    learner: Learner,
    params: PyTree,
    tasks: TaskSource,
    *,
    control: Contender | None = None,
    name: str = "model",
    split: str = "test",
    episodes: int = 600,
    seed: int = 0,
) -> Record:
    """Results as `run` returns them, and `write_report` takes them, for a model trained elsewhere.

    The metric is the one that `run` would use on these tasks.

    Args:
        control: A learner and its parameters, to compare with episode by episode.
        name: What the results call the model.
    """
    plan, data = presets.around(learner, tasks, episodes=episodes, seed=seed)
    rivals = {} if control is None else {"control": ("", control)}
    results = score_plan(plan, data, tasks, split, (learner, params), rivals)
    known = {key: results["config"][key] for key in ("ways", "shots", "queries", "seed")}
    del results["unused"]
    return results | {"method": name, "config": {"dataset": list(tasks.domains), **known}}


def score_plan(
    plan: Plan,
    data: TaskKind,
    tasks: TaskSource,
    split: str,
    model: Contender,
    rivals: Mapping[str, tuple[str, Contender]],
) -> Record:
    """Evaluates `model` and its controls on the plan's episodes of each domain.

    Args:
        rivals: Each control's kind, if that is known, and the control, by name.
    """
    config, problem = plan.config, plan.problem
    tasks = unequal_queries.for_scoring(tasks, config.query_dirichlet, split, config.episodes)

    def run(contender: Contender, name: str) -> Evaluation:
        result = evaluate(
            *contender,
            tasks,
            problem.metric_fn,
            split=split,
            episodes=config.episodes,
            seed=config.seed,
            task_chunk=config.task_chunk,
            label=f"Scoring {name} on {split}",
        )
        if failed := int((~np.isfinite(result.per_episode)).sum()):
            raise UserError(
                f"Adaptation of {name} diverged on {failed} {split} episodes. The model is kept: "
                "try `tsa-jax evaluate` with fewer --test_steps."
            )
        return result

    ours, domains = run(model, config.label), tasks.domains
    parts = {name: slice(i, None, len(domains)) for i, name in enumerate(domains)}
    results = heading(plan, data, split) | {
        "mean": ours.mean,
        "ci95": ours.ci95,
        "by_domain": {name: part._asdict() for name, part in ours.by_domain.items()},
        "per_episode": ours.per_episode.tolist(),
    }
    where = {name: config[name] for name in ("episodes", "seed", "task_chunk")}
    if (inside := coverage(*model, tasks, 0.9, split=split, **where)) is not None:
        results["coverage90"], results["coverage90_ci95"] = estimate(inside, len(domains))
    if ours.clusters is not None:
        count = len(model[1].centroids)
        results["episode_clusters"] = ours.clusters.tolist()
        results["usage"] = {
            name: (np.bincount(ours.clusters[part], minlength=count) / config.episodes).tolist()
            for name, part in parts.items()
        }
    for name, (kind, contender) in rivals.items():
        theirs = run(contender, f"the {name.replace('_', ' ')}").per_episode
        place: Any = results if name == "control" else results.setdefault("baselines", {})
        place[name] = _rival(ours.per_episode, theirs, parts) | ({"kind": kind} if kind else {})
    if plan.network.pretrained:
        found = adapter_usage.survey(plan, model[1], tasks, split, config.episodes)
        control = rivals["control"][1][1] if rivals else None
        results["baselines"] = {"frozen": _rival(ours.per_episode, found.frozen, parts)}
        results["adapters"] = adapter_usage.describe(found, domains, model[1], control)
    return results


def contenders(trained: Mapping[str, controls.Control]) -> dict[str, tuple[str, Contender]]:
    """A run's controls, as `score_plan` takes them."""
    return {
        name: (kind, (plan.learner_for(params), params))
        for name, (kind, plan, params) in trained.items()
    }


def _rival(ours: np.ndarray, theirs: np.ndarray, parts: Mapping[str, slice]) -> Record:
    """Another model's scores on the same episodes, and ours minus those."""

    def compared(part: slice, strata: int = 1) -> Record:
        difference = estimate(ours[part] - theirs[part], strata)
        paired = {"difference": difference.mean, "difference_ci95": difference.ci95}
        return estimate(theirs[part], strata)._asdict() | paired

    return compared(slice(None), len(parts)) | {
        "by_domain": {name: compared(part) for name, part in parts.items()},
        "per_episode": theirs.tolist(),
    }


def heading(plan: Plan, data: TaskKind, split: str) -> Record:
    """What results say besides their scores."""
    config, problem = plan.config, plan.problem
    return {
        "format_version": FORMAT_VERSION,
        "method": config.label,
        "metric": problem.metric,
        "maximize": bool(problem.maximize),
        "task": problem.title + unequal_queries.in_title(config.query_dirichlet),
        "bn_mode": plan.bn_mode,
        "split": split,
        "episodes": config.episodes,
        "episode_set": _episode_set(plan, data, split),
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "backend": jax.default_backend(),
        "versions": {"tsa_jax": VERSION, "jax": jax.__version__},
        "config": config.to_dict(),
        "unused": list(unused_settings(plan, type(data))),
    }


def run_evaluation(
    path: str | os.PathLike[str], changes: Mapping[str, Any] | None = None, split: str = "test"
) -> Record:
    """Scores a run directory or an exported model, with some of its `scoring` settings changed."""
    trained, data, tasks = open_for_scoring(path, changes or {}, split)
    plan = trained.plan
    unequal_queries.check(tasks, plan.config.query_dirichlet)
    if own := PROTOCOLS.get(data.name):
        return heading(plan, data, split) | own.evaluate(trained, data, split)
    model = plan.learner_for(trained.params), trained.params
    return score_plan(plan, data, tasks, split, model, contenders(controls.stored(trained)))


def _episode_set(plan: Plan, data: TaskKind, split: str) -> str:
    """A name that two results share only if they were scored on the same episodes."""
    config = plan.config
    augment = config.augment if split == "train" else ""
    facts = [*data.episode_facts(config, split), split, config.seed, config.episodes, augment]
    facts += [config.query_dirichlet] * bool(config.query_dirichlet)
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
