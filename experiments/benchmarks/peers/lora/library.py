"""This library's LoRA step, through the public functions and the trainer."""

import jax
import numpy as np
import optax

from experiments.benchmarks.peers.library import nest, take_turns
from experiments.benchmarks.peers.lora.problem import HEAD, RANK, TARGETS, Lora
from experiments.benchmarks.peers.problem import INNER_LR, OUTER_LR, Episodes, Pause, Weights
from tsa_jax import Batch, Learner, Task, cross_entropy, learners, meta_update, models
from tsa_jax.cli import runtime
from tsa_jax.core import constants
from tsa_jax.core.types import PyTree


def _learner(problem: Lora, dtype: type) -> Learner:
    encoder = models.load_pretrained("minilm")
    weights = jax.tree.map(lambda x: x.astype(dtype), encoder.init(jax.random.key(0), None))

    def logits(weights: PyTree, tokens: jax.Array) -> jax.Array:
        return encoder.apply(weights, {"input_ids": tokens, "attention_mask": tokens > 0})[0] @ HEAD

    adapted = models.lora(logits, weights, rank=RANK, where="|".join(TARGETS))
    return learners.maml(adapted, cross_entropy, inner_lr=INNER_LR, inner_steps=problem.inner_steps)


def _place(name: str) -> tuple[str, str]:
    block, target, factor = name.split()
    return f"block_{block}.{target}.kernel", factor


def _params(weights: Weights) -> PyTree:
    return {"weights": nest(weights, {name: _place(name) for name in weights})}


def meta_gradient(variant: str, problem: Lora, episodes: Episodes) -> Weights:
    """The meta-gradient at the starting weights, in float64: one outer step of unit ascent."""
    start = problem.weights(np.float64)
    with jax.enable_x64():
        update = meta_update(_learner(problem, np.float64), optax.scale(1.0))
        keys = jax.random.split(jax.random.key(0), problem.tasks)
        tasks = Task(Batch(*episodes[:2]), Batch(*episodes[2:]))
        state, _ = constants.jit(update.step)(update.init(_params(start)), keys, tasks)
        end = jax.device_get(state.params["weights"])
    return {name: end[path][x] - start[name] for name in start for path, x in [_place(name)]}


def run(variant: str, problem: Lora, episodes: list[Episodes], steps: int, pause: Pause) -> None:
    """Trains in turns of `steps` steps until `pause` ends the process. Samples its own episodes."""
    runtime.prepare()
    update = meta_update(_learner(problem, np.float32), optax.adam(OUTER_LR))
    take_turns(update, _params(problem.weights(np.float32)), problem, problem.tasks, steps, pause)
