"""The one training loop."""

import contextlib
import dataclasses
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.clustering import consistency
from tsa_jax.core import constants, interrupts, parallel, progress
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Clustered, Learner, PyTree, TaskSource
from tsa_jax.io.checkpoints import Checkpoints
from tsa_jax.training import batches, fingerprint, optimizers, profiling
from tsa_jax.training.dispatch import Stepper, Taken
from tsa_jax.training.updates import Update

_LOG_LINES = 200
MOST_STEPS = 10**7


class Diverged(UserError):
    """Training gave numbers that are not finite."""


@dataclasses.dataclass
class _Position:
    """What a checkpoint holds besides arrays."""

    step: int = 0
    validated: int = -1
    best_step: int = 0
    first_score: float | None = None
    best_score: float | None = None
    best_parts: list[tuple[float, int]] = dataclasses.field(default_factory=list)  # Score, step.
    seconds: float = 0.0
    # The steps that were timed, their seconds, and those of them spent waiting for tasks.
    timed: list[float] = dataclasses.field(default_factory=lambda: [0, 0.0, 0.0])
    window: list[dict[str, float]] = dataclasses.field(default_factory=list)
    traits: fingerprint.Traits = dataclasses.field(default_factory=dict)


def initialize(learner: Learner, tasks: TaskSource, *, seed: int = 0) -> PyTree:
    """Fresh parameters, shaped by the first training task."""
    support = batches.build(tasks, "train", np.zeros((), int)).support
    key = jax.random.wrap_key_data(jnp.asarray(batches.stream(seed, "init")), impl="threefry2x32")
    return jax.device_get(constants.jit(learner.init)(key, support))


def train(
    update: Update,
    params: PyTree,
    tasks: TaskSource,
    *,
    steps: int,
    meta_batch: int = 4,
    schedule: Callable[[Any], Any] | None = None,
    first_task: int = 0,
    seed: int = 0,
    validate: Callable[[PyTree], float | np.ndarray] | None = None,
    maximize: bool | None = None,
    validations: int = 10,
    validate_start: bool = True,
    checkpoints: Checkpoints | None = None,
    log: Callable[[int, dict[str, float]], None] | None = None,
    label: str | None = None,
    profile: str | os.PathLike[str] | None = None,
) -> PyTree:
    """Runs `update` on every device, over consecutive tasks of the training split.

    Args:
        update: From `meta_update` or `cluster_update`.
        params: Where to start.
        tasks: Each host builds only the tasks of its own devices.
        steps: Outer steps.
        meta_batch: Tasks in a step, over all devices. It need not divide among them.
        schedule: Maps an array of step numbers to factors on the optimizer's updates, which
            peak at about 1. A schedule of learning rates belongs in the optimizer.
        first_task: The index to start from, so that a later phase can see new tasks.
        seed: Seeds the keys that the learner is given.
        validate: Scores parameters, `validations` times along the way. For clustered ones with
            fixed routes it may give each cluster's part of the score, and each cluster is then
            kept at its own best step.
        maximize: Whether a higher score is better. If it is left out the score must behave as a
            loss does: one that rises above its first value is an error.
        validate_start: Whether `params` themselves are scored too, and may be returned.
        checkpoints: Where to save, and to resume from.
        log: Is given a step number and mean metrics, or a score under `"val"`.
        label: The title of a progress bar.
        profile: A directory for a profiler trace of a few steps. All hosts must give one, or none.

    Returns:
        The parameters that scored best, or the last ones if there is no `validate`.

    Raises:
        UserError: If the loss or the parameters stop being finite, the checkpoints are
            another experiment's, or `schedule` or `maximize` cannot be what was meant.
    """
    if steps < 0 or meta_batch < 1 or validations < 1:
        raise UserError("steps must be 0 or more, and meta_batch and validations 1 or more.")
    if steps > MOST_STEPS or first_task + steps * meta_batch > 2**32:
        raise UserError(f"The limits are {MOST_STEPS:,} steps and {2**32:,} tasks in all.")
    consistency.check(update.init, params)
    start, best, at = jax.device_get(jax.jit(update.init)(params)), params, _Position()
    if checkpoints and (found := checkpoints.restore({"state": start, "best": best})):
        start, best, at = found[0]["state"], found[0]["best"], _Position(**found[1])
    if schedule and steps and not at.step:
        optimizers.check_factors(schedule, steps, MOST_STEPS)
    saved, clock = at.step, time.monotonic() - at.seconds

    validate_every, log_every = max(1, -(-steps // validations)), max(1, steps // _LOG_LINES)
    pauses = [validate_every] * bool(validate) + ([checkpoints.every] if checkpoints else [])
    stepper = Stepper(
        update,
        start,
        tasks,
        step=at.step,
        steps=steps,
        meta_batch=meta_batch,
        first_task=first_task,
        seed=seed,
        schedule=schedule,
    )
    window = profiling.window(at.step, steps) if profile else ()
    earliest = 0 if validate_start else 1
    undecided = False  # Whether the run is stopping to ask for `maximize`.
    report = log or (lambda step, values: None)

    def traits() -> fingerprint.Traits:
        return {
            "start": fingerprint.outline(params),
            "seed": int(seed),
            "meta_batch": int(meta_batch),
            "first_task": int(first_task),
            "tasks": fingerprint.outline(batches.build(tasks, "train", np.arange(4))),
            "schedule": fingerprint.outline(stepper.scales[: at.step]),
            fingerprint.STEP: fingerprint.step_effect(stepper),
            fingerprint.ROUNDED: fingerprint.products_are_rounded(),
            **({"maximize": bool(maximize)} if validate and not undecided else {}),
        }

    if checkpoints and at.step > steps:
        raise checkpoints.foreign(f"they are at step {at.step}, past steps={steps}")
    if checkpoints and checkpoints.check and at.step:
        # Checkpoints without traits still hold their start, unless a validation has replaced it.
        known = at.traits or ({"start": fingerprint.outline(best)} if not at.best_step else {})
        given = traits()
        changed = fingerprint.differences(known, given)
        if changed and fingerprint.may_be_rounded(known, given, update, start, tasks):
            changed = fingerprint.differences(known, given, fingerprint.rounding_noise(stepper))
        if changed:
            remedy = " To go on from them all the same, give Checkpoints check=False."
            raise checkpoints.foreign(f"not the same {changed[0]}", remedy)

    def save() -> None:
        nonlocal saved
        if checkpoints and at.step != saved:
            at.traits = traits() if checkpoints.check else {}
            at.seconds = time.monotonic() - clock
            arrays = {"state": parallel.first(stepper.state), "best": best}
            checkpoints.save(at.step, arrays, dataclasses.asdict(at))
            saved = at.step

    def check_direction(score: float) -> None:
        nonlocal undecided
        if at.best_score is None and np.isfinite(score):
            at.first_score = score
        if maximize is None and at.first_score is not None and at.first_score < score < math.inf:
            # This score is the highest so far, so the checkpoint can go on in either direction.
            undecided = True
            save()
            raise UserError(
                f"The validation score rose from {at.first_score:.4g} to {score:.4g} by step "
                f"{at.step}, and train was not told whether that is good. Give maximize=True for a "
                "score such as accuracy, or maximize=False for a loss."
            )

    def consider(score: float, candidate: PyTree) -> None:
        nonlocal best
        report(at.step, {"val": score})
        at.validated, sign = at.step, 1 if maximize else -1
        if np.isfinite(score) and (at.best_score is None or sign * score > sign * at.best_score):
            best, at.best_score, at.best_step = candidate, score, at.step

    def consider_parts(parts: np.ndarray, candidate: Clustered) -> None:
        nonlocal best
        report(at.step, {"val": float(parts.sum())})
        at.validated, sign, stack = at.step, 1 if maximize else -1, best.initializations
        at.best_parts = at.best_parts or [(-sign * sys.float_info.max, 0)] * len(parts)
        better = np.isfinite(parts) & (sign * parts > [sign * x for x, _ in at.best_parts])
        for cluster in np.flatnonzero(better):
            at.best_parts[cluster], at.best_step = (float(parts[cluster]), at.step), at.step
        stack = jax.tree.map(
            lambda new, old: np.where(better, new.T, old.T).T, candidate.initializations, stack
        )
        best = candidate._replace(initializations=stack)
        if np.isfinite(parts).all():
            at.best_score = sum(x for x, _ in at.best_parts)

    def record(taken: Taken) -> None:
        for metrics in taken.metrics:
            at.step += 1
            at.window.append(metrics)
            if not math.isfinite(metrics["loss"]):
                raise _diverged(at.step, saved if checkpoints else 0, update)
            if at.step % log_every == 0 or at.step == steps:
                means = {k: float(np.mean([w[k] for w in at.window])) for k in metrics}
                report(at.step, means)
                at.window = []
                shown = {**means, "best_val": at.best_score}
                bar.set_postfix({k: v for k, v in shown.items() if v is not None}, False)
        bar.update(len(taken.metrics))
        if taken.seconds is not None:
            at.timed = np.add(at.timed, [len(taken.metrics), taken.seconds, taken.waiting]).tolist()

    with progress.bar(label, steps, "step", at.step) as bar:
        try:
            while True:
                due = at.step == steps or (at.step % validate_every == 0 and at.step >= earliest)
                if validate and due and at.validated < at.step:
                    candidate = parallel.first(stepper.state.params)
                    score = np.asarray(validate(candidate), float)
                    check_direction(float(score.sum()))
                    if score.ndim:
                        consider_parts(score, candidate)
                    else:
                        consider(float(score), candidate)
                if checkpoints and (at.step % checkpoints.every == 0 or at.step == steps):
                    save()
                if at.step == steps:
                    break
                ends = [steps, *window, *(at.step + p - at.step % p for p in pauses)]
                with contextlib.ExitStack() as stack:
                    if profile and at.step in window[:1]:
                        stack.enter_context(profiling.traced(profile))
                    for taken in stepper.until(min(end for end in ends if end > at.step)):
                        record(taken)
        except interrupts.Interrupted:
            save()
            raise
    if validate and at.best_score is None:
        raise Diverged("No validation score was finite. Lower the inner rate or the test steps.")
    return best if validate else parallel.first(stepper.state.params)


def _diverged(step: int, saved: int, update: Update) -> Diverged:
    kept = f" The checkpoint of step {saved} is intact." if saved else ""
    return Diverged(
        f"Training diverged at step {step}: the loss or the weights are not finite.{kept} "
        f"Lower inner_lr or outer_lr, or clip the gradients.{consistency.route_advice(update.init)}"
    )
