"""The theory's distance term for a trained run: from each initialization to a task's optimum."""

import os
from typing import Any

import jax
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Clustered, PyTree, Task
from tsa_jax.io import seed_folders
from tsa_jax.io import workdir as files
from tsa_jax.io.results import Record
from tsa_jax.pipeline import controls
from tsa_jax.pipeline.trained import open_for_scoring
from tsa_jax.theory import Distance, distance_to_optimum
from tsa_jax.training.evaluation import estimate
from tsa_jax.training.task_mapper import map_over_tasks


def distances(workdir: str | os.PathLike[str], *, episodes: int, steps: int, **code: Any) -> Record:
    """Estimates E‖θ − θ_T*‖² on `episodes` validation tasks of each domain.

    A task's optimum is where `steps` inner steps on all of its examples end. `models` has an
    entry for the single initialization, and for TSA and its control if the run has them.
    """
    if episodes < 2 or steps < 1:
        raise UserError(f"Give 2 or more episodes and 1 or more steps, not {episodes} and {steps}.")
    workdir = seed_folders.one_run(workdir)
    files.read_settings(workdir)
    trained, _, tasks = open_for_scoring(workdir, code, "val")
    plan, config, base = trained.plan, trained.plan.config, trained.plan.config.label
    if not (plan.method.clusterable and plan.takes_steps):
        raise UserError(
            f"{config.label} does not descend from one set of weights, so it has no such "
            "distance. Use a run of a method that TSA can wrap, or of TSA over it."
        )
    models = {}
    if config.clustered:
        base = base.removeprefix("tsa_")
        models[base] = trained.open_phase(files.FIRST_PHASE).params
    if controlled := controls.kinds(plan).get("control") in ("single", "shared"):
        models["control"] = trained.open_phase(files.CONTROL).params
    models[config.label] = trained.params
    learner, loss_fn = plan.adapting_for(steps), plan.problem.loss_fn

    def measure(params: PyTree, key: jax.Array, task: Task) -> Distance:
        route = plan.route() if isinstance(params, Clustered) else None
        return distance_to_optimum(learner, loss_fn, params, key, task, route)

    collect, count = map_over_tasks(measure, config.task_chunk), episodes * len(tasks.domains)
    found: dict[str, Distance] = {}
    for name, params in models.items():
        found[name] = collect(params, tasks, "val", count, config.seed, f"Distance from {name}")
        if failed := int((~np.isfinite(found[name]).all(axis=0)).sum()):
            raise UserError(
                f"Descent from {name} diverged on {failed} of {count} tasks. Try fewer --steps."
            )

    record: Record = {"method": config.label, "split": "val", "episodes": episodes, "steps": steps}
    record["models"], strata = {}, len(tasks.domains)
    for name, (squared, loss) in found.items():
        record["models"][name] = {
            **estimate(np.asarray(squared), strata)._asdict(),
            "loss": estimate(np.asarray(loss), strata)._asdict(),
            "by_domain": {
                domain: estimate(np.asarray(squared)[i::strata])._asdict()
                for i, domain in enumerate(tasks.domains)
            },
        }
    if config.clustered:
        single = "control" if controlled else base
        gaps = np.subtract(found[config.label].squared, found[single].squared)
        record["difference"] = {"against": single, **estimate(gaps, strata)._asdict()}
    return record


def describe(result: Record) -> str:
    """What `distances` found, as text."""

    def interval(part: Record, sign: str = "") -> str:
        return f"{part['mean']:{sign}.4g} ± {part['ci95']:.2g}"

    lines = [
        "Mean squared distance from the initialization to a task's optimum, with 95% intervals.",
        f"{result['episodes']} validation tasks for each domain; the optimum is where "
        f"{result['steps']} inner steps on all of a task's examples end.",
        "",
        f"{'':14}{'Squared distance':24}Loss there",
    ]
    for name, model in result["models"].items():
        lines.append(f"{name:14}{interval(model):24}{interval(model['loss'])}")
    if difference := result.get("difference"):
        pair = f"{result['method']} minus {difference['against']}"
        lines += ["", f"{pair}, paired by task: {interval(difference, '+')}"]
    return "\n".join([*lines, "", "If more --steps still lower the loss, descent stopped short."])
