"""Whether `vmap` over seeds pays: outer steps on curves, for each seed in turn and for all at once.

taskset -c 0 python -m experiments.benchmark_seeds
"""

import time

import jax
import numpy as np
import optax

import tsa_jax
from tsa_jax.core.types import Clustered, PyTree
from tsa_jax.pipeline import presets

SEEDS, STEPS, ROUNDS = 3, 30, 7


def ratios(method: str) -> np.ndarray:
    """For each round, the time under `vmap` over that in turn. On a CPU it is processor time."""
    plan, data = presets.resolve({"method": method})
    config, tasks = plan.config, data.tasks(plan.config)
    params, adam = tsa_jax.initialize(plan.base, tasks), optax.adam(1e-3)
    update = tsa_jax.meta_update(plan.base, adam)
    if config.clustered:
        update = tsa_jax.cluster_update(plan.base, plan.route(), adam, gather=config.gather)
        stack = jax.tree.map(lambda x: np.stack([x] * int(config.clusters)), params)
        params = Clustered(stack, params, np.zeros((config.clusters, 1), np.float32))
    keys = jax.random.split(jax.random.key(0), config.meta_batch)

    def steps(state: PyTree, batches: PyTree) -> PyTree:
        return jax.lax.scan(lambda state, x: update.step(state, keys, x), state, batches)[0]

    drawn = tasks.sample("train", np.arange(STEPS * config.meta_batch))
    one = jax.jit(update.init)(params), jax.tree.map(lambda x: np.stack(np.split(x, STEPS)), drawn)
    one, every = jax.device_put((one, jax.tree.map(lambda x: np.stack([x] * SEEDS), one)))
    single, batched = jax.jit(steps), jax.jit(jax.vmap(steps))
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    found = []
    for _ in range(1 + ROUNDS):  # The first compiles.
        began = clock()
        jax.block_until_ready([single(*one) for _ in range(SEEDS)])
        middle = clock()
        jax.block_until_ready(batched(*every))
        found.append((clock() - middle) / (middle - began))
    return np.array(found[1:])


if __name__ == "__main__":
    print(f"| Method | Time of {SEEDS} seeds under vmap, over that in turn (range) |\n|---|---|")
    for name in ("maml", "tsa_maml", "alpaca"):
        x = ratios(name)
        print(f"| {name} | {np.median(x):.2f} ({x.min():.2f} to {x.max():.2f}) |", flush=True)
