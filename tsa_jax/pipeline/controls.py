"""TSA's controls. Each takes as many steps as TSA, and lacks one thing that TSA has.

| Kind | Settings | Start |
|---|---|---|
| `single` | TSA's | θ*, with no clusters |
| `shared` | TSA's | TSA's clusters and routes, all with one set of weights |
| `random` | Tasks are routed at random | As many clusters, all at θ* |
| `wide` | One network with the parameters of all the clusters | Its own θ* |
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from tsa_jax.core.notices import notice, some
from tsa_jax.core.types import Clustered, PyTree
from tsa_jax.io import workdir
from tsa_jax.models import grafting
from tsa_jax.pipeline import phases
from tsa_jax.pipeline.phase import Phase, Run, run_phases
from tsa_jax.pipeline.plan import Fitted, Plan
from tsa_jax.pipeline.trained import Trained

FIRST = "control"
"""The name of a run's first control. Any others are named after their kind."""


class Control(NamedTuple):
    """How to train a control.

    Attributes:
        plan: Its settings.
        start: The phases that lead from TSA's trained model to where the control starts.
        is_clustered, share_weights: As `phases.later_phases` takes them.
    """

    plan: Plan
    start: list[Phase]
    is_clustered: bool = False
    share_weights: bool = False


def kinds(plan: Plan) -> dict[str, str]:
    """The kind of each of a run's controls, by the name of its files and phases."""
    if not plan.config.control:
        return {}
    first, *rest = plan.recipe.control_kinds(plan.config)
    return {FIRST: first} | {f"{kind}_control": kind for kind in rest}


def describe(plan: Plan, clusters: int) -> dict[str, tuple[Control, list[Phase]]]:
    """Each control by name, with all its phases, for a model with so many clusters.

    The first phase is given TSA's trained model.
    """
    found = {}
    for name, kind in kinds(plan).items():
        if clusters == 1 and not (plan.config.prune or plan.config.fall_back):
            # TSA itself took the control's steps.
            copy = Phase(name, lambda run, model: model.initialization(0), workdir.of_phase(name))
            found[name] = Control(plan, []), [copy]
        else:
            control = _CONTROLS[kind](plan, name, clusters)
            found[name] = control, [*control.start, *_later_phases(control, name)]
    return found


def train(run: Run, model: PyTree) -> dict[str, Fitted]:
    """The controls of `model`, by name. Those that are stored are not trained again."""
    if not run.plan.config.control:
        return {}
    trained = {}
    for name, (control, its_phases) in describe(run.plan, len(model.centroids)).items():
        _discard_stale_work(run, name, control)
        params = run_phases(run.with_plan(control.plan), its_phases, model)
        trained[name] = Fitted(control.plan, params, kinds(run.plan)[name])
    return trained


def stored(model: Trained) -> dict[str, Fitted]:
    """The controls that a finished run keeps, under the settings that `model` is scored with."""
    named = kinds(model.plan) if model.in_run else {}
    return {
        name: model.open_phase(workdir.of_phase(name))._replace(kind=kind)
        for name, kind in named.items()
    }


_THETA = Phase("start", lambda run, model: model.reference)


def _single(plan: Plan, name: str, clusters: int) -> Control:
    return Control(plan, [_THETA])


def _shared(plan: Plan, name: str, clusters: int) -> Control:
    def tie_weights(run: Run, starts: Clustered) -> Clustered:
        stack = jax.tree.map(
            lambda is_weight, each, one: np.stack([one] * len(each)) if is_weight else each,
            grafting.is_weight(starts.reference),
            starts.initializations,
            starts.reference,
        )
        return starts._replace(initializations=stack)

    start = [_THETA, phases.CLUSTERING, Phase("start", tie_weights)]
    return Control(plan, start, is_clustered=True, share_weights=True)


def _random(plan: Plan, name: str, clusters: int) -> Control:
    config = dataclasses.replace(plan.config, routing="random", prune=False)
    start = Phase("start", lambda run, model: phases.with_copies(model))
    return Control(plan.rebuilt(config), [start], is_clustered=True)


def _wide(plan: Plan, name: str, clusters: int) -> Control:
    wide, is_from_scratch = plan.recipe.widened(plan, clusters)
    if not is_from_scratch:
        return Control(wide, [_THETA])
    nothing = Phase("start", lambda run, model: None)
    return Control(wide, [nothing, *phases.first_phases(wide, f"{name}_")])


_CONTROLS: dict[str, Callable[[Plan, str, int], Control]] = {
    "single": _single,
    "shared": _shared,
    "random": _random,
    "wide": _wide,
}


def _later_phases(control: Control, name: str) -> list[Phase]:
    """TSA's phases after clustering. As TSA may, a single network may return to its θ*."""
    plan = control.plan
    *warm, last = phases.later_phases(
        plan, name, is_clustered=control.is_clustered, share_weights=control.share_weights
    )
    # Without supervised steps, the last phase has validated θ* already, as its start.
    if control.is_clustered or not (plan.config.fall_back and warm):
        return [*warm, last]

    def train_or_fall_back(run: Run, start: PyTree) -> PyTree:
        params = last.train(run, start)
        has_own = control.start[-1].file is not None
        theta = run_phases(run, control.start if has_own else phases.first_phases(plan))
        return theta if phases.validates_better(run, theta, params) else params

    return [*warm, last._replace(train=train_or_fall_back)]


def _discard_stale_work(run: Run, name: str, control: Control) -> None:
    """A control that has yet to train its own θ* cannot keep later work, which began elsewhere."""
    theta = f"{name}_{workdir.FIRST_PHASE}"
    if not any(phase.file == theta for phase in control.start):
        return
    if any(run.directory.read_model(file) for file in (workdir.of_phase(name), theta)):
        return
    for later in (f"{name}_warm", name):
        run.directory.discard(later)
    if earlier := [record["name"] for record in run.about.get("earlier_data", ())]:
        notice(
            "The wide control trains on this run's data only, while TSA started from weights "
            f"that were trained on {some(earlier)}. That may account for some of the gap."
        )
