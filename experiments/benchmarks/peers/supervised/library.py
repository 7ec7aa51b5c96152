"""This library's supervised step, as a warm start takes it; in float32, or in `bfloat16`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.benchmarks.peers import library
from experiments.benchmarks.peers.problem import Pause, Weights
from experiments.benchmarks.peers.supervised.problem import (
    CLASSES,
    LEARNING_RATE,
    Groups,
    Supervised,
)
from tsa_jax.cli import runtime
from tsa_jax.core.types import Batch
from tsa_jax.models import ConvNet
from tsa_jax.training import supervised
from tsa_jax.training.updates import Update, meta_update

_PLACES = library.PLACES | {f"scale{i}": (f"block{i}", "norm_scale") for i in range(4)}


def _update(variant: str, problem: Supervised, optimizer: optax.GradientTransformation) -> Update:
    dtype = jnp.bfloat16 if variant == "bfloat16" else None

    def network(outputs: int | None) -> ConvNet:
        return ConvNet(outputs, problem.filters, 4, "mean", True, dtype, widening=problem.widening)

    return meta_update(supervised.classifier_of(network, CLASSES), optimizer)


def meta_gradient(variant: str, problem: Supervised, batch: Groups) -> Weights:
    """The gradient at the starting weights, in float64: one step of unit ascent."""
    params = library.nest(problem.weights(np.float64), _PLACES)
    with jax.enable_x64():
        update = _update(variant, problem, optax.scale(1.0))
        keys = jax.random.split(jax.random.key(0), problem.groups)
        state, _ = jax.device_get(jax.jit(update.step)(update.init(params), keys, Batch(*batch)))
    change = jax.tree.map(np.subtract, state.params, params)
    return {name: change[layer][leaf] for name, (layer, leaf) in _PLACES.items()}


def run(variant: str, problem: Supervised, batches: list[Groups], steps: int, pause: Pause) -> None:
    """Trains in turns of `steps` steps until `pause` ends the process. Samples its own batches."""
    runtime.prepare()
    update = _update(variant, problem, supervised.optimizer(LEARNING_RATE, muon_rate=0))
    params = library.nest(problem.weights(np.float32), _PLACES)
    library.take_turns(update, params, problem.source(), problem.groups, steps, pause)
