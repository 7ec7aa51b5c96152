"""How long a run will take on this machine.

A copy of the run takes a few steps of every phase in a temporary directory, and their speeds are
multiplied by the run's budgets. The copy compiles the programs that the run will use, so little of
its time is lost. It never reads the test split.
"""

import copy
import logging
import tempfile
import time
from collections.abc import Callable, Mapping

import jax
import numpy as np

from tsa_jax.core import progress
from tsa_jax.core.config import AUTO, Config
from tsa_jax.core.types import PyTree
from tsa_jax.io import workdir as files
from tsa_jax.pipeline import controls
from tsa_jax.pipeline.controls import Control
from tsa_jax.pipeline.phases import Run
from tsa_jax.pipeline.plan import Plan
from tsa_jax.training import batches, dispatch, task_mapper
from tsa_jax.training.evaluation import evaluate

Train = Callable[[Run], tuple[PyTree, Mapping[str, Control]]]
"""Takes a run through its phases, and returns its model and its controls."""

# With more steps than this, or more input values, a run takes over a few minutes on two CPU cores.
_MANY_STEPS, _MANY_VALUES = 50_000, 10**9
_TRIAL_STEPS = 12  # Of each phase. The first compiles, and is not timed.
_TRIAL_TASKS_PER_CLUSTER = 8
_TITLES = {"warm_start": "warm start", "meta": "meta-training", "tsa": "TSA"}
_log = logging.getLogger(__name__)


def is_long(run: Run) -> bool:
    """Whether the run is long enough for its start to be worth timing."""
    config = run.plan.config
    meta_steps = _first_steps(config) + config.cluster_steps
    supervised_steps = _warm_steps(config) + config.cluster_warm_steps
    task_values = batches.task_size(run.tasks, "train") if meta_steps else 0
    image_values = 3 * config.image_size**2
    values = meta_steps * config.meta_batch * task_values
    values += supervised_steps * config.warm_batch * image_values
    return meta_steps + supervised_steps > _MANY_STEPS or values > _MANY_VALUES


def measure(run: Run, train: Train) -> dict[str, float]:
    """The seconds that each phase of the run should take, and its validation and test."""
    config, began = run.plan.config, time.monotonic()
    _log.info("Timing a few steps of each phase.")
    with tempfile.TemporaryDirectory(prefix="tsa-jax-") as folder, progress.hidden():
        trial = _shortened(run, folder)
        with trial.directory.claimed(trial.about, check=lambda: None):
            model, rivals = train(trial)
            speeds = (trial.directory.read(files.SECONDS) or {}).get("speed", {})
    seconds = {"compilation": time.monotonic() - began}
    for phase, speed in speeds.items():
        seconds[phase] = _steps(run.plan, phase) / speed["steps_per_second"]

    # The seconds of one episode, for the model that each meta-training phase leaves.
    first = model.reference if config.clustered else model
    episode = {"meta": _episode_seconds(run, run.plan, first)}
    if config.clustered:
        episode["tsa"] = _episode_seconds(run, run.plan, model)
        # Routing a task costs about what its signature does, and each task is adapted twice.
        routing = max(episode["tsa"] - episode["meta"], episode["meta"] / 2)
        seconds["clustering"] = 2 * routing * config.cluster_tasks
    episode |= {name: _episode_seconds(run, x.plan, x.params) for name, x in rivals.items()}
    domains = len(run.tasks.domains)
    validated = sum(episode[phase] for phase in episode if phase in speeds)
    tested = sum(episode[name] for name in ("tsa" if config.clustered else "meta", *rivals))
    seconds["validation"] = validated * (config.validations + 1) * config.val_episodes * domains
    seconds["test"] = tested * config.episodes * domains

    if folds := len(getattr(run.data, "folds", ())):  # Each is trained as the run itself is.
        once = seconds["compilation"] + seconds["test"]
        seconds["cross_validation"] = folds * (sum(seconds.values()) - once)
    return seconds


def describe(seconds: Mapping[str, float]) -> str:
    """The total, and each part that is at least a fiftieth of it."""
    total = sum(seconds.values())
    parts = [
        f"{_TITLES.get(name, name.replace('_', ' '))} {in_words(part)}"
        for name, part in seconds.items()
        if part >= total / 50
    ]
    return f"about {in_words(total)} on this machine ({', '.join(parts)})"


def in_words(seconds: float) -> str:
    """A duration in the unit that suits it, to about two digits."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 36_000 else f"{seconds / 3600:,.0f} h"


def _shortened(run: Run, folder: str) -> Run:
    """The same run in `folder`, with a few steps of each phase."""
    config = run.plan.config
    # Small steps are sent to the devices in groups, and the first group is not timed.
    group = dispatch.block_steps(run.tasks, "host", config.meta_batch)[0]
    most = dict.fromkeys(("more_steps", "cluster_steps"), max(_TRIAL_STEPS, 3 * group))
    most |= {"cluster_warm_steps": _TRIAL_STEPS, "validations": 1, "val_episodes": 1}
    if not config.init_from:
        most |= {"warm_steps": _TRIAL_STEPS, "steps": most["cluster_steps"]}
    # An untrained network may find no groups, so each domain is taken to become a cluster.
    clusters = len(run.tasks.domains) if config.clusters == AUTO else config.clusters
    most["cluster_tasks"] = _TRIAL_TASKS_PER_CLUSTER * max(clusters, jax.device_count())
    budgets = {name: min(config[name], limit) for name, limit in most.items()}
    if not config.prune:
        budgets["clusters"] = min(clusters, budgets["cluster_tasks"])

    plan = copy.copy(run.plan)  # The copy shares the run's learners and their compiled programs.
    plan.config, plan.base = config.replace(**budgets), run.plan.base
    about = run.about | {"config": plan.config.to_dict()}
    return run._replace(plan=plan, directory=files.Workdir(folder, 10**9), about=about)


def _steps(plan: Plan, phase: str) -> int:
    """The steps of the phase with this name."""
    config = plan.config
    if phase in ("warm_start", "meta"):
        return config.warm_steps if phase == "warm_start" else _first_steps(config)
    # A wide control starts from scratch, and so repeats the steps before clustering too.
    wide = controls.kinds(plan).get(phase.removesuffix("_warm")) == "wide"
    if phase.endswith("_warm"):
        return config.cluster_warm_steps + (config.warm_steps if wide else 0)
    return config.cluster_steps + (config.steps if wide else 0)


def _first_steps(config: Config) -> int:
    return config.more_steps if config.init_from else config.steps


def _warm_steps(config: Config) -> int:
    return 0 if config.init_from or config.warm_from else config.warm_steps


def _episode_seconds(run: Run, plan: Plan, params: PyTree) -> float:
    """The time to score one validation episode, once that is compiled."""
    block = task_mapper.block_width(params, run.tasks, "val") * jax.device_count()
    domains = len(run.tasks.domains)
    episodes = max(1, 2 * block // domains)
    for _ in ("compiles", "is timed"):
        began = time.monotonic()
        evaluate(
            plan.learner_for(params),
            params,
            run.tasks,
            plan.problem.metric_fn,
            split="val",
            episodes=episodes,
            task_chunk=plan.config.task_chunk,
        )
    return (time.monotonic() - began) / (block * float(np.ceil(episodes * domains / block)))
