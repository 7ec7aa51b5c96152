"""A whole run: settings in, phases in turn, results out."""

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any

from tsa_jax.core import interrupts, parallel, rehearsal
from tsa_jax.core.config import Config
from tsa_jax.core.errors import UserError
from tsa_jax.core.formulations import formulation
from tsa_jax.core.notices import each_notice_once
from tsa_jax.core.types import PyTree
from tsa_jax.io import workdir as files
from tsa_jax.io.files import write_atomically
from tsa_jax.io.results import RESULTS, Record
from tsa_jax.kinds.kind import TaskKind
from tsa_jax.pipeline import (
    checks,
    controls,
    diagnostics,
    phases,
    presets,
    resuming,
    reuse,
    scoring,
    several_seeds,
    sharing,
    trained,
)
from tsa_jax.pipeline.controls import Control
from tsa_jax.pipeline.phases import Phase, Run
from tsa_jax.pipeline.plan import Plan
from tsa_jax.pipeline.pretrained import adapter_recipe
from tsa_jax.pipeline.protocols import PROTOCOLS
from tsa_jax.pipeline.request import Request, open_data, read_request
from tsa_jax.pipeline.unused import refuse_unused, unused_settings
from tsa_jax.training import loop, profiling, startup

_log = logging.getLogger(__name__)


def run(workdir: str | os.PathLike[str], **settings: Any) -> Record:
    """Trains in `workdir`, or resumes there, then tests; as `tsa-jax train` does.

    Args:
        settings: The flags of `tsa-jax train`, by name. `network`, `method` and `dataset` may also
            be the objects that a reference would name. With `seeds`, each gets a run of its own
            inside `workdir`, and the results' intervals cover both tasks and seeds.

    Returns:
        What `results.json` holds.
    """
    where = {one.name: settings.pop(one.name) for one in startup.SETTINGS if one.name in settings}
    startup.start(**where)
    profile = settings.pop("profile", None)
    chosen = settings.pop("formulation", None)
    with formulation(chosen), profiling.enabled(profile), each_notice_once():
        return _run(workdir, settings)


def _run(workdir: str | os.PathLike[str], settings: Record) -> Record:
    seeds = settings.pop("seeds", None)
    request = read_request(settings)
    if seeds is not None:
        return several_seeds.run_each(workdir, seeds, request, _prepare, _carry_out)
    request = several_seeds.alone(request, workdir)
    prepared = _prepare(request, workdir, workdir)
    with interrupts.deferred():
        return _carry_out(prepared, request)


def _prepare(
    request: Request, workdir: str | os.PathLike[str], begun: str | os.PathLike[str]
) -> Run:
    """Checks a run, which keeps the defaults of any run in `begun`. Nothing is written."""
    record = resuming.begun_run(begun)
    inherited = reuse.inherit(request, workdir)
    plan, data = _resolve(inherited, resuming.earlier_defaults(record, request.given))
    tasks = data.tasks(plan.config)
    sharing.check(plan)
    checks.check_plan(plan, data, tasks)
    controls.check(plan, data.name in PROTOCOLS)
    _refuse_unused(request, workdir, plan, data, record)
    if record is None:
        data.check_splits()
        reuse.check_code(plan, workdir)
    elif data.first_tasks:
        data.refuse_seen(data.records(), ["test"])
    about = trained.describe(plan, data) | reuse.earlier_data(plan.config, data, workdir)
    resuming.refuse_other_hosts(about)
    return Run(plan, data, tasks, files.Workdir(workdir, plan.config.checkpoint_every), about)


def _carry_out(run: Run, request: Request) -> Record:
    path = run.directory.path
    with run.directory.claimed(
        run.about | {"given": sorted(request.given)},
        lambda: resuming.refuse_differences(path, run.about, run.plan),
    ):
        try:
            return _finish(run)
        except loop.Diverged as error:
            raise UserError(f"{error} {resuming.after_divergence(path, run.plan.config)}") from None


def _resolve(inherited: Request, earlier: Record) -> tuple[Plan, TaskKind]:
    data = open_data(inherited, earlier=earlier)
    kept = {name: value for name, value in earlier.items() if name not in data.facts}
    config = presets.complete(inherited._replace(given=inherited.given | kept), data)
    plan = Plan(config, data.problem(config), inherited.code)
    if kept:
        with contextlib.suppress(UserError):  # Today's preset need not suit an old command.
            fresh = presets.complete(inherited, data)
            resuming.announce_kept(config, fresh, unused_settings(plan, type(data)))
    return plan, data


def _refuse_unused(
    request: Request,
    workdir: str | os.PathLike[str],
    plan: Plan,
    data: TaskKind,
    begun: Record | None,
) -> None:
    """Refuses settings that do nothing, unless the run has begun with them or would have them."""
    unused = unused_settings(plan, type(data))

    def usual() -> list[Mapping[str, Any]]:
        configs = [Config.from_dict(begun["config"])] if begun else []
        rest = {name: value for name, value in request.given.items() if name not in unused}
        with contextlib.suppress(UserError):  # The rest may not be a valid command by itself.
            inherited = reuse.inherit(request._replace(given=rest), workdir)
            configs.append(presets.complete(inherited, data))
        return list(configs)

    refuse_unused(request.given, unused, usual)


def _finish(run: Run) -> Record:
    if finished := run.directory.read(RESULTS):
        _log.info("This run has finished, and is not trained again.")
    params, rivals = _train(run)
    return finished or _test(run, params, rivals)


def _train(run: Run) -> tuple[PyTree, dict[str, Control]]:
    """The model's parameters, and its controls by name."""
    if run.plan.network.pretrained:
        params, control = adapter_recipe.train(run)
        return params, {} if control is None else {"control": Control("wide", run.plan, control)}
    config = run.plan.config
    start = phases.through(run, phases.first_phases(config))
    unchanged = [Phase(files.MODEL, lambda run, params: params)]
    later = phases.later_phases(config, control=False) if config.clustered else unchanged
    params = phases.through(run, later, start)
    return params, controls.train(run, params)


def _pair(params: PyTree, rivals: dict[str, Control]) -> tuple[PyTree, PyTree]:
    """The model's parameters, and its first control's or None."""
    return params, rivals["control"].params if rivals else None


def _test(run: Run, params: PyTree, rivals: dict[str, Control]) -> Record:
    plan, directory = run.plan, run.directory
    model, compared = (plan.learner_for(params), params), scoring.contenders(rivals)
    if own := PROTOCOLS.get(run.data.name):
        scores = own.test(run, _pair(params, rivals), lambda fold: _pair(*_train(fold)))
        results = scoring.heading(plan, run.data, "test") | scores
    else:
        results = scoring.score_plan(plan, run.data, run.tasks, "test", model, compared)
    times = directory.read(files.SECONDS) or {}
    results |= {key: times.get(key, {}) for key in ("seconds", "speed")}
    found = (directory.read(files.CLUSTERING) or {}).get("clustering")
    if found and not plan.config.prune and found["clusters"] == len(params.centroids):
        results["clustering"] = found
    models = {plan.config.label: params}
    if rivals and (rivals["control"].kind in controls.ALIKE or plan.network.pretrained):
        models["control"] = rivals["control"].params
    if curves := diagnostics.inner_curves(plan, run.tasks, models):
        results["inner_curves"] = curves
    if fits := diagnostics.fits(plan, run.tasks, models):
        results["fits"] = fits

    def draw() -> None:
        from tsa_jax.report.curve_plots import overview

        write_atomically(directory.path / files.PICTURE, overview(results))

    if not rehearsal.active():
        parallel.from_leader(draw)
    directory.write(RESULTS, results)
    return results
