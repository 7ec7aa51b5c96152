"""Starting from another run's warm start (`warm_from`) or whole first phase (`init_from`).

A run that adds clusters to another (`extend`) starts from its first phase too, so that the same
signature routes tasks to the old clusters and to the new.
"""

import dataclasses
import os
from typing import Any

from tsa_jax.core import parallel
from tsa_jax.core.config import SETTINGS, Config, InnerLoopSettings, base_of, settings_with
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.core.settings import Role, as_text, settings_of, short_name
from tsa_jax.io import migrations, workdir
from tsa_jax.io.files import as_path, full_name
from tsa_jax.io.model_file import trained_on
from tsa_jax.io.results import Record
from tsa_jax.kinds.kind import TaskKind
from tsa_jax.pipeline.kinds import stored_kind
from tsa_jax.pipeline.plan import Plan
from tsa_jax.pipeline.presets import FOLLOWERS
from tsa_jax.pipeline.request import Request
from tsa_jax.pipeline.resuming import recorded
from tsa_jax.pipeline.trained import refuse_edited_code

_ANSWERING = (
    *("signature", "signature_steps", "signature_size", "routing"),
    *settings_of(InnerLoopSettings),
)


def inherit(request: Request, own: str | os.PathLike[str]) -> Request:
    """Adds the reused run's settings under the given ones. Its budget is a fact, and wins."""
    given = dict(request.given)
    if extends := given.get("extend") and full_name(given["extend"]):
        if given.get("warm_from") or full_name(given.get("init_from") or extends) != extends:
            raise UserError(
                "--extend starts from that run, so it takes no --init_from or --warm_from."
            )
        given |= {"extend": extends, "init_from": extends}
    if given.get("init_from") and given.get("warm_from"):
        raise UserError("Give --init_from or --warm_from, not both.")
    flag = "init_from" if given.get("init_from") else "warm_from"
    if not given.get(flag):
        return request
    given[flag] = full_name(given[flag])
    record = _source_record(given[flag], own)
    theirs, takes_first_phase = migrations.stored_config(record["config"]), flag == "init_from"
    if extends:
        given |= _routing_to_keep(given, theirs)
        if not record["own"]:
            parallel.from_leader(lambda: bool(workdir.open_model(extends)))  # It must be finished.
    _refuse_another_model(given, flag, theirs)

    for follower, leader in FOLLOWERS.items():
        if leader in given:
            given.setdefault(follower, given[leader])
    if takes_first_phase:
        if theirs.clustered:
            given.setdefault("cluster_lr", theirs.cluster_lr)
        # From here on `steps` counts all the steps, wherever they were taken.
        more = given.get("more_steps", 0) - (theirs.more_steps if record["own"] else 0)
        theirs = dataclasses.replace(theirs, steps=theirs.steps + more)
    values, of_first_phase = theirs.as_dict(), settings_with(Role.LEARNER)
    for name in settings_with(Role.BUDGET):
        if takes_first_phase or name not in of_first_phase:
            if given.get(name, values[name]) != values[name]:
                notice(f"--{name} is {values[name]}, as in the reused run.")
            given[name] = values[name]
    names = set(settings_with(Role.NETWORK | Role.INHERITED))
    names.update(of_first_phase if takes_first_phase else ())
    if given.get("dataset", theirs.dataset) != theirs.dataset:
        names.remove("dataset_options")
    return request._replace(given={name: values[name] for name in names} | given)


def _routing_to_keep(given: Record, theirs: Config) -> Record:
    """The settings that the old clusters and the new must share, as one learner runs them all."""
    source = given["extend"]
    if not (theirs.clustered and theirs.routing == "centroids"):
        raise UserError(
            f"--extend adds to clusters that tasks are routed to by their centroids, and {source} "
            "has none. Train a new run on all the data."
        )
    kept = {name: getattr(theirs, name) for name in _ANSWERING}
    for name in (name for name in kept if given.get(name, kept[name]) != kept[name]):
        raise UserError(
            f"--extend: {source} has --{name}={as_text(kept[name])}, and its clusters would answer "
            f"differently with {as_text(given[name])}. Leave the flag out."
        )
    return kept | {"method": given.get("method", theirs.method), "tsa": theirs.tsa}


def _refuse_another_model(given: Record, flag: str, theirs: Config) -> None:
    source, method = given[flag], base_of(given.get("method", SETTINGS["method"].default))
    shown = "extend" if given.get("extend") else flag
    if flag == "warm_from" and not theirs.warm_steps:
        raise UserError(f"The run in {source} had no warm start, so --warm_from cannot use it.")
    if flag == "init_from" and _plain(method) != _plain(theirs.base_method):
        raise UserError(
            f"--{shown}: {source} trained {theirs.base_method}, not {method}. "
            f"Use --method={theirs.base_method} or TSA over it."
        )
    for name in settings_with(Role.NETWORK):
        if name in given and _plain(given[name]) != _plain(getattr(theirs, name)):
            raise UserError(
                f"--{shown}: {source} has --{name}={as_text(getattr(theirs, name))}, not "
                f"{as_text(given[name])}. Leave the flag out to keep that run's network."
            )


def check_code(plan: Plan, own: str | os.PathLike[str]) -> None:
    """Refuses a user's network or method that does not compute what it did in the reused run."""
    config = plan.config
    source = config.init_from or config.warm_from
    flags = {"network", "method"} if config.init_from else {"network"}
    if not (source and flags & set(plan.code)):
        return
    record = _source_record(source, own)
    theirs, problem = migrations.stored_config(record["config"]), None
    # This run may have other settings, so the code is tried under those of the reused run.
    then = theirs
    if not config.init_from:
        then = dataclasses.replace(config, seed=theirs.seed, dtype=theirs.dtype)
    if "task" in record:
        kind, notes = stored_kind(record, theirs)
        problem = kind.restore(theirs, notes)
    if problem is None and "dataset" in plan.code and record.get("probes"):
        # Their loss was their dataset's own, and a run on other tasks may well have another.
        names = {short_name(x.dataset[0]) for x in (theirs, config)}
        flags = flags if len(names) == 1 else {"network"}
    before = Plan(then, problem or plan.problem, plan.code)
    refuse_edited_code(record, before, source, config.allow_edits, flags)


def earlier_data(config: Config, data: TaskKind, own: str | os.PathLike[str]) -> Record:
    """The records of any other data that the reused weights were trained on, to be stored."""
    if not (source := config.init_from or config.warm_from):
        return {}
    record, ours = _source_record(source, own), [one["fingerprint"] for one in data.records()]
    known = [one["name"] for one in trained_on(record) if one["fingerprint"] in ours]
    if config.extend and known and not record["own"]:
        raise UserError(
            f"--extend: {source} was trained on {some(known)} already. Give only the new data as "
            "--dataset."
        )
    return {"earlier_data": [one for one in trained_on(record) if one["fingerprint"] not in ours]}


def _source_record(source: str, own: str | os.PathLike[str]) -> Record:
    def find() -> Record:
        # A resumed run has its own copy of the phase, and outlives its source.
        gone = not as_path(source).exists() and (as_path(own) / workdir.SETTINGS).exists()
        return recorded(own if gone else source) | {"own": gone}

    return parallel.from_leader(find)


def _plain(value: Any) -> Any:
    return short_name(value) if isinstance(value, str) else value
