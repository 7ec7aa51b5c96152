"""Starting from another run's warm start (`warm_from`) or whole first phase (`init_from`)."""

import os
from typing import Any

from tsa_jax.core import parallel
from tsa_jax.core.config import Config, base_of, fields
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice
from tsa_jax.core.settings import as_text
from tsa_jax.core.types import PyTree
from tsa_jax.io import metrics_log, workdir
from tsa_jax.io.files import as_path, full_name
from tsa_jax.io.model_file import StoredModel
from tsa_jax.io.results import Record, read_record
from tsa_jax.kinds.kind import SPLITS, TaskKind
from tsa_jax.pipeline import user_code
from tsa_jax.pipeline.kinds import kind_named
from tsa_jax.pipeline.plan import Plan
from tsa_jax.pipeline.presets import FOLLOWERS
from tsa_jax.pipeline.request import Request
from tsa_jax.pipeline.resuming import recorded
from tsa_jax.pipeline.trained import refuse_edited_code, restore, trained_on


def inherit(request: Request, own: str | os.PathLike[str]) -> Request:
    """Adds the reused run's settings under the given ones. Its budget is a fact, and wins."""
    s = dict(request.given)
    if s.get("init_from") and s.get("warm_from"):
        raise UserError("Give --init_from or --warm_from, not both.")
    flag = "init_from" if s.get("init_from") else "warm_from"
    if not s.get(flag):
        return request
    s[flag] = full_name(s[flag])

    record = _source_record(s[flag], own)
    theirs, whole = Config.from_dict(record["config"]), flag == "init_from"
    if not whole and not theirs.warm_steps:
        raise UserError(f"The run in {s[flag]} had no warm start, so --warm_from cannot use it.")
    ours = base_of(s.get("method", fields()["method"].default))
    if whole and _plain(ours) != _plain(theirs.base_method):
        raise UserError(
            f"--init_from: {s[flag]} trained {theirs.base_method}, not {ours}. "
            f"Use --method={theirs.base_method} or TSA over it."
        )
    for name in fields("network"):
        if name in s and _plain(s[name]) != _plain(theirs[name]):
            raise UserError(
                f"--{flag}: {s[flag]} has --{name}={as_text(theirs[name])}, not "
                f"{as_text(s[name])}. Leave the flag out to keep that run's network."
            )
    for follower, leader in FOLLOWERS.items():
        if leader in s:
            s.setdefault(follower, s[leader])
    if whole and theirs.clustered:
        s.setdefault("cluster_lr", theirs.cluster_lr)
    if whole:  # From here on `steps` counts them all, wherever they were taken.
        more = s.get("more_steps", 0) - theirs.more_steps * record.get("own", False)
        theirs = theirs.replace(steps=theirs.steps + more)
    for name in (name for name in fields("budget") if whole or name not in fields("learner")):
        if s.get(name, theirs[name]) != theirs[name]:
            notice(f"--{name} is {theirs[name]}, as in the reused run.")
        s[name] = theirs[name]
    names = set(fields("network", "inherited", *["learner"] * whole))
    if "dataset" in s and s["dataset"] != theirs.dataset:
        names.remove("dataset_options")
    return request._replace(given={name: theirs[name] for name in names} | s)


def check_code(plan: Plan, own: str | os.PathLike[str]) -> None:
    """Refuses a user's network or method that does not compute what it did in the reused run."""
    config = plan.config
    source = config.init_from or config.warm_from
    flags = {"network", "method"} if config.init_from else {"network"}
    if not (source and flags & set(plan.code)):
        return
    record = _source_record(source, own)
    theirs, task = Config.from_dict(record["config"]), record.get("task")
    # This run may have other settings, so the code is tried under those of the reused run.
    then = theirs if config.init_from else config.replace(seed=theirs.seed, dtype=theirs.dtype)
    problem = kind_named(task["kind"]).restore(theirs, task["notes"]) if task else None
    if problem is None and "dataset" in plan.code and record.get("probes"):
        # Their loss was their dataset's own, and a run on other tasks may well have another.
        names = {user_code.short_name(x.dataset[0]) for x in (theirs, config)}
        flags = flags if len(names) == 1 else {"network"}
    before = Plan(then, problem or plan.problem, plan.code)
    refuse_edited_code(record, before, source, config.allow_edits, flags)


def earlier_data(config: Config, data: TaskKind, own: str | os.PathLike[str]) -> Record:
    """The records of any other data that the reused weights were trained on, to be stored."""
    if not (source := config.init_from or config.warm_from):
        return {}
    record, ours = _source_record(source, own), [one["fingerprint"] for one in data.records()]
    return {"earlier_data": [one for one in trained_on(record) if one["fingerprint"] not in ours]}


def _source_record(source: str, own: str | os.PathLike[str]) -> Record:
    def find() -> Record:
        # A resumed run has its own copy of the phase, and outlives its source.
        gone = not as_path(source).exists() and (as_path(own) / workdir.SETTINGS).exists()
        return recorded(own if gone else source) | {"own": gone}

    return parallel.from_leader(find)


def borrow(
    source: str, name: str, like: PyTree, data: TaskKind, directory: workdir.Workdir
) -> PyTree:
    """The file `name` of the run in `source`. Its log and its times become part of this run's."""
    folder = as_path(source)
    phases = ("warm_start",) if name == workdir.WARM_START else ("warm_start", "meta")

    def read() -> tuple[StoredModel, dict[str, float]]:
        data.refuse_seen(trained_on(workdir.read_settings(folder)), SPLITS)
        stored = workdir.open_model(folder, name)
        restore(stored, like, folder / name)
        for line in metrics_log.read_lines(folder):
            if (phase := line.pop("phase")) in phases:
                directory.logger(phase)(line.pop("step"), line)
        timed = folder / workdir.SECONDS
        return stored, read_record(timed)["seconds"] if timed.exists() else {}

    stored, seconds = parallel.from_leader(read)
    for phase in (phase for phase in phases if phase in seconds):
        directory.note_seconds(phase, seconds[phase])
    return restore(stored, like, folder / name)


def _plain(value: Any) -> Any:
    return user_code.short_name(value) if isinstance(value, str) else value
