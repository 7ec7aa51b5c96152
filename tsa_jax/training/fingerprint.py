"""Telling whether checkpoints are those of the experiment that is about to resume from them.

A learner and an optimizer are closures, with no settings to compare. So a checkpoint records what
one more step would do to it, and the same step is tried on resuming. Numbers are compared within
a tolerance, since a run may resume on other devices. It is wider where products are rounded to
fewer bits than float32 has, which changes a gradient by a percent or more.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core import target
from tsa_jax.core.types import PyTree, TaskSource
from tsa_jax.training import batches
from tsa_jax.training.dispatch import Stepper
from tsa_jax.training.updates import TrainState, Update

Fingerprint = dict[str, Any]
"""JSON-ready facts, keyed by what a refusal calls them."""

STEP = "learner or optimizer"
ROUNDED = "rounded products"  # It is recorded, but may differ.
_SAMPLED = 128
# Relative tolerances: two for float32, and one for rounded products.
_SKETCH_TOLERANCE, _STEP_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 5e-3, 2e-2
_ROUNDING = 2**-8  # The largest relative error of bfloat16.
_NOISE_TRIALS = 4


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The arguments of `train` that must stay the same when it resumes from a checkpoint.

    Attributes:
        start: The initial parameters.
        maximize: Whether a higher validation score is better; None if that does not matter yet.
    """

    update: Update
    start: PyTree
    tasks: TaskSource
    seed: int
    meta_batch: int
    first_task: int
    maximize: bool | None

    def fingerprint(self, stepper: Stepper, step: int) -> Fingerprint:
        """Returns what identifies this experiment after `step` steps. It costs one trial step."""
        found = {
            "start": sketch(self.start),
            "seed": int(self.seed),
            "meta_batch": int(self.meta_batch),
            "first_task": int(self.first_task),
            "tasks": sketch(batches.build(self.tasks, "train", np.arange(4))),
            "schedule": sketch(stepper.scales[:step]),
            STEP: _step_effect(stepper),
            ROUNDED: products_are_rounded(),
        }
        if self.maximize is not None:
            found["maximize"] = self.maximize
        return found

    def differences(
        self, stored: Fingerprint, stepper: Stepper, state: TrainState, step: int
    ) -> list[str]:
        """Names what differs from the fingerprint of the checkpoint that `state` was read from."""
        given = self.fingerprint(stepper, step)
        changed = _differing_keys(stored, given)
        if changed and _may_be_rounded(stored, given, self.update, state, self.tasks):
            return _differing_keys(stored, given, rounding_noise(stepper))
        return changed


def sketch(tree: PyTree) -> list[list[float]]:
    """Each leaf's norm, and its projection on a fixed direction."""
    leaves = (
        np.nan_to_num(np.ravel(x).astype(np.float32), posinf=0, neginf=0)
        for x in jax.tree.leaves(tree)
    )
    return [
        [float(np.linalg.norm(x)), float(x @ np.sin(np.arange(1.0, x.size + 1) ** 1.5))]
        for x in leaves
    ]


def _step_effect(stepper: Stepper) -> list[list[float]]:
    """What one more step would do to the parameters, and to the optimizer's state."""
    return list(map(_change, *stepper.try_step()))


def products_are_rounded() -> bool:
    """Whether float32 products are computed from fewer bits, as on a TPU and on most GPUs."""
    factor = np.float32(1 + 2**-12)  # Too fine for bfloat16 and for TensorFloat-32.
    matrix = np.full((128, 128), factor)
    found = float(np.asarray(jnp.matmul(matrix, matrix))[0, 0])
    return target.platform() != "cpu" or not math.isclose(found, 128 * factor**2, rel_tol=1e-4)


def _may_be_rounded(
    stored: Fingerprint, given: Fingerprint, update: Update, state: TrainState, tasks: TaskSource
) -> bool:
    """Whether the devices, then or now, or the learner itself compute with less than float32."""
    if stored.get(ROUNDED, True) or given[ROUNDED]:
        return True
    keys, batch = jax.random.split(jax.random.key(0)), batches.build(tasks, "train", np.arange(2))
    return "f16[" in str(jax.make_jaxpr(update.step)(state, keys, batch))  # And so "bf16[".


def rounding_noise(stepper: Stepper) -> list[np.ndarray]:
    """How far each number of `_step_effect` moves if the parameters are off by bfloat16's rounding.

    An inner loop can magnify rounding many times over, so this is measured and not assumed.
    """
    rng = np.random.default_rng(0)

    def perturb(x: np.ndarray) -> np.ndarray:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return np.asarray(x * (1 + _ROUNDING * rng.normal(size=x.shape)), x.dtype)

    exact = _step_effect(stepper)
    trials = [
        list(map(_change, *stepper.try_step(lambda params: jax.tree.map(perturb, params))))
        for _ in range(_NOISE_TRIALS)
    ]
    return [
        np.abs(np.subtract(perturbed, part)).max(0)
        for part, *perturbed in zip(exact, *trials, strict=True)
    ]


def _differing_keys(
    stored: Fingerprint, given: Fingerprint, noise: list[np.ndarray] | None = None
) -> list[str]:
    """The traits that both have, and that differ.

    Args:
        noise: From `rounding_noise`, to allow for rounded products.
    """
    compared = [key for key in given if key in stored and key != ROUNDED]
    return [key for key in compared if not _same(key, stored[key], given[key], noise)]


def _change(before: PyTree, after: PyTree) -> list[float]:
    """The change in evenly spaced numbers of a tree, among all that it holds."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    changes = [np.ravel(np.subtract(b, a, dtype=np.float32)) for a, b in pairs]
    flat = np.nan_to_num(np.concatenate([np.zeros(0, np.float32), *changes]))
    return flat[np.linspace(0, flat.size - 1, min(flat.size, _SAMPLED), dtype=int)].tolist()


def _same(key: str, old: Any, new: Any, noise: list[np.ndarray] | None) -> bool:
    if not isinstance(new, list):
        return old == new
    if key == STEP and noise is None:
        return all(_mostly_close(a, b, _STEP_TOLERANCE, 0) for a, b in zip(old, new, strict=True))
    if key == STEP and noise is not None:
        parts = zip(old, new, noise, strict=True)
        return all(_mostly_close(a, b, _ROUNDED_TOLERANCE, 1.5 * spread) for a, b, spread in parts)
    if len(old) != len(new):
        return False
    old, new = np.reshape(old, (-1, 2)), np.reshape(new, (-1, 2))
    allowed = _SKETCH_TOLERANCE * old[:, :1]
    if noise is not None and key in ("start", "tasks"):
        # An array that should be zero, such as a mean of centred values, holds only rounding.
        allowed = _ROUNDED_TOLERANCE * old[:, :1] + _SKETCH_TOLERANCE * old[:, 0].max(initial=0)
    return bool((np.abs(old - new) <= allowed).all())


def _mostly_close(old: list[float], new: list[float], share: float, slack: Any) -> bool:
    """Not all: under Adam, a weight that the loss does not depend on moves by rounding noise."""
    moved = np.logical_or(old, new)
    return (~np.isclose(old, new, rtol=share, atol=slack)).sum() <= moved.sum() / 3
