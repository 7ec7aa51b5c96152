"""TSA's controls. Each takes TSA's steps, and lacks one thing that TSA has.

`single` is θ* trained on. `shared` has TSA's routes, batches and statistics for each cluster, but
one set of weights. `wide` is `single` on a network with the parameters of all the clusters, so it
goes through the first phases too. `random` has as many clusters, to which tasks are sent at random.
"""

import bisect
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax

from tsa_jax.core import parallel
from tsa_jax.core.config import ALL
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.core.types import Clustered, PyTree
from tsa_jax.io import workdir as files
from tsa_jax.pipeline import phases, sharing
from tsa_jax.pipeline.phases import Phase, Run
from tsa_jax.pipeline.plan import Plan
from tsa_jax.pipeline.trained import Trained

ALIKE = ("single", "shared")  # The kinds that the run's own network and route can run.
_WIDTHS = ("filters", "hidden")
# These options act on what a route has found, so a control without TSA's routes cannot have them.
_UNROUTED: dict[str, Any] = {
    "prune": False,
    "stop_each": False,
    "recluster": False,
    "share_steps": "size",
}


class Control(NamedTuple):
    """A trained control, and the plan that runs it."""

    kind: str
    plan: Plan
    params: PyTree


def kinds(plan: Plan) -> dict[str, str]:
    """The kind of each of a run's controls, by the name of its files and phases."""
    config = plan.config
    if not config.control:
        return {}
    if plan.network.pretrained:
        return {"control": "wide"}
    # With no statistics to store and no supervised batches, those two are the same model.
    plain = not (config.stores_statistics or config.cluster_warm_steps)
    first, *rest = dict.fromkeys(
        "single" if plain and x == "shared" else x for x in config.controls
    )
    return {"control": first} | {f"{kind}_control": kind for kind in rest}


def check(plan: Plan, own_protocol: bool) -> None:
    """Refuses controls that this run could not train."""
    asked = set(kinds(plan).values())
    if plan.network.pretrained:
        if asked and plan.config.controls not in (("single",), ("wide",)):
            raise UserError("Over a pretrained network the control is wide. Leave out --controls.")
    elif own_protocol and asked - {"single"}:
        raise UserError("A table has the single control only. Leave out --controls.")
    elif "wide" in asked and _size(_widened(plan, 2.0)) == _size(plan):
        raise UserError(
            "--controls=wide raises --filters or --hidden, and this network takes neither. Train "
            "a larger one in a run of its own, and compare the two with `tsa-jax report`."
        )


def train(run: Run, model: Clustered) -> dict[str, Control]:
    """The controls of `model`, by name. Those that are stored are not trained again."""
    return {name: _train(run, model, name, kind) for name, kind in kinds(run.plan).items()}


def stored(model: Trained) -> dict[str, Control]:
    """The controls that a finished run keeps, under the settings that `model` is scored with."""
    found = {}
    for name, kind in kinds(model.plan).items() if model.in_run else ():
        plan, file = model.plan, files.of_phase(name)
        if kind not in ALIKE and not plan.network.pretrained:
            kept = parallel.from_leader(functools.partial(files.open_model, model.path, file))
            own = {x: kept.about["config"][x] for x in (*_WIDTHS, "routing", *_UNROUTED)}
            plan = _with(plan, **own)
        found[name] = Control(kind, plan, model._replace(plan=plan).beside(file))
    return found


def _train(run: Run, model: Clustered, name: str, kind: str) -> Control:
    plan, config, count = run.plan, run.plan.config, len(model.centroids)
    if count == 1 and not (config.prune or config.fall_back):  # TSA took the same steps.
        same = Phase(files.of_phase(name), lambda run, _: model.initialization(0))
        return Control(kind, plan, phases.through(run, [same]))
    start, own = model.reference, plan
    if kind == "shared":
        plan = _with(plan, shared_blocks=ALL, warm_together=True)
        start = sharing.tied(plan, phases.through(run, [phases.CLUSTER], start))
    elif kind == "random":
        plan = _with(plan, **_UNROUTED, routing="random")
        start = phases.copies(model)
    elif kind == "wide":
        plan, start = _as_wide_as(plan, count), None
    run = run._replace(plan=plan, about=run.about | {"config": plan.config.to_dict()})
    first = _own_first_phases(run, name) if kind == "wide" else []
    *warm, last = phases.from_starts(plan.config, name)

    def train_on(run: Run, params: PyTree) -> PyTree:
        params = last.make(run, params)
        # TSA may return to θ*. Without supervised steps, this phase has validated that already.
        if config.fall_back and warm and not isinstance(params, Clustered):
            single = phases.through(run, first, start)
            return single if phases.validates_better(run, single, params) else params
        return params

    params = phases.through(run, [*first, *warm, Phase(last.file, train_on)], start)
    return Control(kind, own if kind in ALIKE else plan, params)  # Those share TSA's programs.


def _own_first_phases(run: Run, name: str) -> list[Phase]:
    """The wide control's way to a θ* of its own, with the steps and the schedules of TSA's."""
    *warm, meta = phases.first_phases(run.plan.config, f"{name}_")
    if not any(run.directory.read_model(file) for file in (files.of_phase(name), meta.file)):
        for later in (f"{name}_warm", name):  # Whatever they hold did not start from this θ*.
            run.directory.discard(later)
        if earlier := [record["name"] for record in run.about.get("earlier_data", ())]:
            notice(
                f"The wide control trains on this run's data only, while TSA started from weights "
                f"that were trained on {some(earlier)}. That may account for some of the gap."
            )
    return [*warm, meta]


def _as_wide_as(plan: Plan, clusters: int) -> Plan:
    """The narrowest network with the parameters of so many, with every other setting the same."""
    config, wanted = plan.config, _size(plan, clusters)
    widest = max(config.hidden, default=1) if config.network == "mlp" else config.filters
    factors = [width / widest for width in range(widest, 2 * clusters * widest)]
    at = bisect.bisect_left(
        factors, wanted, hi=len(factors) - 1, key=lambda x: _size(_widened(plan, x))
    )
    # A reused run's weights have the other width. Its steps are counted in this run's settings.
    return _with(_widened(plan, factors[at]), init_from="", warm_from="", more_steps=0)


def _widened(plan: Plan, factor: float) -> Plan:
    def scaled(width: int) -> int:
        return math.ceil(round(width * factor, 6))

    if plan.config.network == "mlp":
        return _with(plan, hidden=tuple(map(scaled, plan.config.hidden)))
    return _with(plan, filters=scaled(plan.config.filters))


def _with(plan: Plan, **changes: Any) -> Plan:
    config = plan.config.replace(**changes)
    return plan if config == plan.config else Plan(config, plan.problem, plan.code)


def _size(plan: Plan, clusters: int = 1) -> int:
    """The parameters of so many clusters, with those that they share counted once."""
    sizes = [math.prod(x.shape) for x in jax.tree.leaves(plan.shapes())]
    shared = jax.tree.leaves(sharing.shared_arrays(plan)) if clusters > 1 else []
    once = sum(itertools.compress(sizes, shared))
    return once + clusters * (sum(sizes) - once)
