"""Times k-means against scikit-learn, in turns, from the same seeds and for the same iterations.

    python -m experiments.benchmark_kmeans                  # a quick size
    python -m experiments.benchmark_kmeans --points=10000   # 10,000 x 30,000: about 5 GB

Both start from the same NumPy array, so our time includes handing it to the device.
"""

import os
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
from absl import app, flags

from tsa_jax.clustering.k_means import kmeans

_POINTS = flags.DEFINE_integer("points", 2000, "Rows.", lower_bound=2)
_WIDTH = flags.DEFINE_integer("width", 30_000, "Numbers in a row.", lower_bound=1)
_K = flags.DEFINE_integer("k", 5, "Clusters.", lower_bound=1)
_ITERATIONS = flags.DEFINE_integer("iterations", 20, "The most iterations.", lower_bound=1)
_REPEATS = flags.DEFINE_integer("repeats", 5, "Timed runs of each.", lower_bound=1)


def make_points(count: int, width: int) -> np.ndarray:
    """A noisy 8-dimensional cloud with no clear groups, which takes many iterations to settle."""
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((8, width), np.float32)
    points = rng.standard_normal((count, 8), np.float32) @ basis
    for row in points:
        row += rng.random(width, np.float32)
    return points


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    if _K.value > _POINTS.value:
        raise app.UsageError("--k must not be more than --points.")
    try:
        from sklearn.cluster import KMeans
    except ImportError:
        raise SystemExit("This benchmark needs scikit-learn: pip install scikit-learn") from None

    points, k, limit = make_points(_POINTS.value, _WIDTH.value), _K.value, _ITERATIONS.value
    init = points[:k].copy()

    def ours() -> tuple[float, int]:
        result = kmeans(jax.random.key(0), points, k, init=init, max_iterations=limit)
        return float(result.inertia), int(result.iterations)

    def theirs() -> tuple[float, int]:
        fitted = KMeans(k, init=init, n_init=1, max_iter=limit, tol=0).fit(points)
        return fitted.inertia_, fitted.n_iter_

    runs: dict[str, Callable[[], tuple[float, int]]] = {"tsa-jax": ours, "scikit-learn": theirs}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    answers = {}
    for _ in range(1 + _REPEATS.value):
        for name, run in runs.items():
            start = time.perf_counter()
            answers[name] = run()
            seconds[name].append(time.perf_counter() - start)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(f"{len(points):,} x {points.shape[1]:,} float32, k = {k}")
    print(f"jax {jax.__version__} on {jax.default_backend()}; CPU cores: {cores}\n")
    print("| | Median s | Range s | First call s | Iterations | Inertia |\n" + "|---" * 6 + "|")
    for name, (first, *rest) in seconds.items():
        inertia, iterations = answers[name]
        print(
            f"| {name} | {statistics.median(rest):.2f} | {min(rest):.2f} to {max(rest):.2f} "
            f"| {first:.2f} | {iterations} | {inertia:.6g} |"
        )
    (inertia, iterations), (their_inertia, their_iterations) = answers.values()
    if iterations != their_iterations or not np.isclose(inertia, their_inertia, rtol=1e-4):
        raise SystemExit("\nThe iterations or inertias differ, so the times are not comparable.")
    ratios = [b / a for a, b in zip(*seconds.values(), strict=True)][1:]
    print(
        f"\nscikit-learn's time over ours: {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)} pairs)"
    )


if __name__ == "__main__":
    app.run(main)
