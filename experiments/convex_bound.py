"""Measured excess risk against Theorem 1 and Corollary 1, on tasks that meet their assumptions.

    python -m experiments.convex_bound --output=runs/convex_bound.png

A task is logistic regression on the unit sphere, so the loss is convex with G = 1 and L = 1/4, and
its optimum is the weight vector that generates its labels. The optima fall into three groups.
"""

import functools
import io
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from tsa_jax.clustering.k_means import kmeans, nearest
from tsa_jax.core.adaptation import adapt
from tsa_jax.core.errors import UserError
from tsa_jax.io.files import write_atomically
from tsa_jax.theory import Bounds
from tsa_jax.training.evaluation import Estimate, estimate

_OUTPUT = flags.DEFINE_string("output", "runs/convex_bound.png", "Where to save the plot.")
_TASKS = flags.DEFINE_integer("tasks", 1000, "Tasks for each point.", lower_bound=3)
_RATE = flags.DEFINE_float("learning_rate", 2.0, "α, at most 1/L = 4.")
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the tasks.", lower_bound=0)

DIMENSION, GROUPS, POPULATION = 5, 3, 2000
STEPS, SIZES = (1, 2, 4, 8, 16, 32, 64), (2, 4, 8, 16, 32, 64, 128, 256)
FIXED_STEPS, FIXED_SIZE = 2, 32
METHODS = ("One start", "Three starts")


class Point(NamedTuple):
    risk: Estimate
    bound: float


def _sphere(rng: np.random.Generator, *shape: int) -> np.ndarray:
    x = rng.standard_normal((*shape, DIMENSION), np.float32)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def _loss(weights: jax.Array, batch: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
    """Cross-entropy against labels or their probabilities, over the rows that count."""
    x, y, counts = batch
    return jnp.average(jax.nn.softplus(x @ weights) - y * (x @ weights), weights=counts)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, 0, 0, None, None, None, None))
def _excess_risk(
    start: jax.Array,
    optimum: jax.Array,
    x: jax.Array,
    y: jax.Array,
    population: jax.Array,
    rate: float,
    steps: int,
    size: int,
) -> jax.Array:
    end = adapt(_loss, start, (x, y, jnp.arange(len(x)) < size), steps=steps, learning_rate=rate)
    exact = population, jax.nn.sigmoid(population @ optimum), jnp.ones(len(population))
    return _loss(end, exact) - _loss(optimum, exact)


def measure(tasks: int, rate: float, seed: int) -> dict[tuple[str, int, int], Point]:
    """The risk and its bound by (method, q, K). Starts come from tasks that are not scored."""
    rng = np.random.default_rng(seed)
    centres = 3 * np.eye(GROUPS, DIMENSION)
    seen, optima = centres[rng.integers(GROUPS, size=(2, tasks))]
    seen, optima = (w + 0.3 * rng.standard_normal(w.shape) for w in (seen, optima))
    x, population = _sphere(rng, tasks, max(SIZES)), _sphere(rng, POPULATION)
    chance = 1 / (1 + np.exp(-np.einsum("tkd,td->tk", x, optima)))
    y = np.float32(rng.random(chance.shape) < chance)
    centroids = np.asarray(kmeans(jax.random.key(seed), seen, GROUPS).centroids)

    points = {}
    for method, starts in zip(METHODS, (seen.mean(0, keepdims=True), centroids), strict=True):
        # The corollary needs a start that does not depend on the support set.
        clusters = np.asarray(jax.vmap(nearest, (0, None))(optima, starts))
        for steps, size in [(q, FIXED_SIZE) for q in STEPS] + [(FIXED_STEPS, k) for k in SIZES]:
            bounds = Bounds(
                lipschitz=1, smoothness=0.25, learning_rate=rate, steps=steps, support_size=size
            )
            risks = _excess_risk(starts[clusters], optima, x, y, population, rate, steps, size)
            bound = bounds.clustered_excess_risk(starts, optima, clusters)
            points[method, steps, size] = Point(estimate(risks), bound)
    return points


def plot(points: dict[tuple[str, int, int], Point]) -> bytes:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    panels = [
        (left, STEPS, [(q, FIXED_SIZE) for q in STEPS], f"Inner steps q (K = {FIXED_SIZE})"),
        (right, SIZES, [(FIXED_STEPS, k) for k in SIZES], f"Support size K (q = {FIXED_STEPS})"),
    ]
    for axes, ticks, settings, label in panels:
        for method, colour in zip(METHODS, ("#D55E00", "#0072B2"), strict=True):
            row = [points[method, q, k] for q, k in settings]
            mean, error = np.transpose([point.risk for point in row])
            axes.plot(ticks, [p.bound for p in row], "--", color=colour, label=f"{method}: bound")
            axes.plot(ticks, mean, "o-", color=colour, markersize=4, label=f"{method}: measured")
            axes.fill_between(ticks, mean - error, mean + error, color=colour, alpha=0.2, lw=0)
        axes.set(xscale="log", yscale="log", xlabel=label)
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    left.set(ylabel="Excess risk", ylim=(min(p.risk.mean for p in points.values()) / 2, 1e3))
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    return buffer.getvalue()


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    try:
        points = measure(_TASKS.value, _RATE.value, _SEED.value)
        write_atomically(_OUTPUT.value, plot(points))
    except (UserError, OSError) as error:
        raise SystemExit(str(error)) from None
    print("| q | K | " + " | ".join(f"{method} | Bound" for method in METHODS) + " |")
    print("|---" * 6 + "|")
    for steps, size in dict.fromkeys(key[1:] for key in points):
        row = (points[method, steps, size] for method in METHODS)
        cells = (f"{p.risk.mean:.4f} ± {p.risk.ci95:.4f} | {p.bound:.3g}" for p in row)
        print(f"| {steps} | {size} | {' | '.join(cells)} |")
    broken = sum(point.risk.mean > point.bound for point in points.values())
    print(f"\n{broken} of {len(points)} measurements exceed their bound. Saved {_OUTPUT.value}")


if __name__ == "__main__":
    app.run(main)
