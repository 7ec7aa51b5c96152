"""Small tasks and tools for testing learners."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tsa_jax.core.types import Batch, Padded, Task
from tsa_jax.models import as_model


def key(seed=0):
    """A key of the generator that compiles fastest."""
    return jax.random.key(seed, impl="unsafe_rbg")


def blobs(count, seed, support_labels=(2, 0, 1, 0, 2, 1, 0), queries=9):
    """Stacked 3-way tasks. Two of the 10 inputs tell classes apart; the rest are louder noise."""
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, (count, 1))
    angles = angles + 2 * np.pi / 3 * rng.permuted(np.tile(np.arange(3), (count, 1)), axis=1)
    centres = np.stack([np.cos(angles), np.sin(angles)], -1)

    def batch(labels):
        inputs = 1.5 * rng.normal(size=(count, len(labels), 10))
        inputs[..., :2] = centres[:, labels] + 0.1 * inputs[..., :2]
        targets = np.tile(np.eye(3)[labels], (count, 1, 1))
        return Batch(inputs.astype(np.float32), targets.astype(np.float32))

    return Task(batch(np.array(support_labels)), batch(np.arange(queries) % 3))


def pick(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def padded(batch, classes=None):
    """The same rows, with rows of NaN (or an impossible label) before, among and after them."""
    places = [0, 2, len(jax.tree.leaves(batch)[0])]

    def pad(x):
        return np.insert(x, places, np.nan if x.dtype.kind == "f" else -7, axis=0)

    mask = np.insert(np.ones(places[-1], bool), places, False)
    return Padded(*jax.tree.map(pad, tuple(batch)), mask, classes)


def scalar_model(start):
    """A model whose output is its one weight times its input."""
    return as_model(lambda w, x: w * x, jnp.asarray(start))


def half_square(outputs, targets):
    return jnp.mean(jnp.square(outputs - targets)) / 2


def quadratic_task(a, s, q):
    """With `scalar_model` and `half_square`: L_S = a(θ − s)²/2 and L_Q = (θ − q)²/2."""
    root, one = np.full((1, 1), a**0.5), np.ones((1, 1))
    return Task(Batch(root, root * s), Batch(one, one * q))


def meta_gradient(learner, params, task):
    """The loss, and its gradient."""
    return jax.jit(jax.value_and_grad(lambda p: learner.loss(p, key(), task)[0]))(params)


def predictions(learner, params, support, inputs):
    return jax.jit(lambda p: learner.predict(learner.adapt(p, key(), support), inputs))(params)


def meta_train(learner, params, tasks, optimizer):
    """One step for each batch of `tasks`, which are `[steps, batch, ...]`."""

    def step(carry, batch):
        params, state, rng = carry
        rng, step_key = jax.random.split(rng)
        losses = jax.vmap(lambda p, task: learner.loss(p, step_key, task)[0], (None, 0))
        grads = jax.grad(lambda p: losses(p, batch).mean())(params)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state, rng), None

    return jax.lax.scan(step, (params, optimizer.init(params), key()), tasks)[0][0]


def in_batches(tasks, size):
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), tasks)


def mean_score(learner, params, tasks, metric):
    def score(task):
        adapted = learner.adapt(params, key(), task.support)
        return metric(learner.predict(adapted, task.query.inputs), task.query.targets)

    return jax.vmap(score)(tasks).mean()


def assert_close(actual, expected, tolerance=1e-5):
    check = functools.partial(
        np.testing.assert_allclose, rtol=tolerance, atol=tolerance, equal_nan=False
    )
    jax.tree.map(check, actual, expected)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def random_like(tree, seed=0, scale=0.5):
    """Normal values in the shapes of `tree`, in the default precision."""
    rng, dtype = np.random.default_rng(seed), jnp.result_type(float)
    return jax.tree.map(lambda x: (scale * rng.normal(size=x.shape)).astype(dtype), tree)


def random_params(learner, support):
    """Parameters of the right shapes, without compiling `init`."""
    return random_like(jax.eval_shape(learner.init, key(), support))


def assert_gradient_matches_differences(fn, params):
    """Compares `grad(fn)` with central differences along random directions. Needs float64."""
    both = jax.jit(jax.value_and_grad(fn))
    grads = flat(both(params)[1])
    for seed in (1, 2, 3):
        direction = random_like(params, seed)
        up, down = (
            both(jax.tree.map(lambda p, d, h=h: p + h * d, params, direction))[0]
            for h in (1e-6, -1e-6)
        )
        np.testing.assert_allclose(grads @ flat(direction), (up - down) / 2e-6, rtol=1e-5)
