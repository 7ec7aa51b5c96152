import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from tsa_jax.core import losses
from tsa_jax.core.adaptation import adapt
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Batch, Clustered, Task
from tsa_jax.learners.maml import maml
from tsa_jax.theory import Bounds, distance_to_optimum, mean_squared_distance

# Convex losses of a prediction z = w·x with ‖x‖ = 1 and y = ±1: (loss, G, L).
CONVEX = {
    "logistic": (lambda z, y: jax.nn.softplus(-y * z), 1.0, 0.25),
    "pseudo-huber": (lambda z, y: jnp.sqrt(1 + (z - y) ** 2), 1.0, 1.0),
}
CASES, DIM, K = 4000, 3, 4


def bounds(**changes):
    setting = {"lipschitz": 3, "smoothness": 2, "learning_rate": 0.25, "steps": 3}
    return Bounds(**{**setting, "support_size": 9, **changes})


def test_bounds_by_hand():
    # ρ = 2, so the stability is 2·3·(8 − 1) / (2·9) = 7/3.
    assert bounds().stability() == pytest.approx(7 / 3)
    assert bounds().loss_gap() == pytest.approx(7)
    assert bounds().gradient_gap() == pytest.approx(14 / 3)
    assert bounds().excess_risk(5) == pytest.approx(7 + 10)
    assert bounds(steps=1).stability() == pytest.approx(4 * 0.25 * 3 / 9)
    assert bounds(steps=10_000).excess_risk(1) == math.inf
    corollary = bounds().clustered_excess_risk([[0], [10]], [[1], [13]], [0, 1])
    assert corollary == pytest.approx(7 + (1 + 9) / 2 / 0.5)


@pytest.mark.parametrize(
    "wrong", [{"learning_rate": 0.6}, {"steps": 0}, {"lipschitz": math.nan}, {"support_size": -1}]
)
def test_settings_outside_the_theorem_are_refused(wrong):
    with pytest.raises(UserError, match=next(iter(wrong))):
        bounds(**wrong)


def test_bad_distances_and_clusters_are_refused():
    with pytest.raises(UserError, match="negative"):
        bounds().excess_risk(-1)
    with pytest.raises(UserError, match="index below 1"):
        bounds().clustered_excess_risk([[0]], [[1]], [-1])


@functools.cache
def trial(name):
    """Compiles, for many cases: adapting to a support set, and to it with one example replaced."""

    def loss(w, batch):
        return jnp.mean(CONVEX[name][0](batch[0] @ w, batch[1]))

    def one(start, other, x, y, rate, steps):
        support, replaced, fresh = (x[:K], y[:K]), (x[1:], y[1:]), (x[K:], y[K:])
        end, moved = (
            adapt(loss, start, batch, steps=steps, learning_rate=rate)
            for batch in (support, replaced)
        )

        def gap(w):
            return loss(w, fresh) - loss(w, support)

        # The gaps at the start have mean zero, so subtracting them removes only noise.
        return {
            "above": loss(end, support) - loss(other, support),
            "moved": jnp.linalg.norm(end - moved),
            "loss_gap": gap(end) - gap(start),
            "gradient_gap": jax.grad(gap)(end) - jax.grad(gap)(start),
        }

    return jax.jit(jax.vmap(one, (0, 0, 0, 0, None, None)))


@pytest.mark.parametrize("steps", [1, 2, 10])
@pytest.mark.parametrize("share", [0.05, 1.0])
@pytest.mark.parametrize("name", CONVEX)
def test_lemmas_hold_on_random_convex_tasks(name, share, steps):
    _, lipschitz, smoothness = CONVEX[name]
    rate = share / smoothness
    limit = Bounds(
        lipschitz=lipschitz, smoothness=smoothness, learning_rate=rate, steps=steps, support_size=K
    )
    rng = np.random.default_rng(steps)
    x = rng.normal(size=(CASES, K + 1, DIM))
    x /= np.linalg.norm(x, axis=-1, keepdims=True)
    y = rng.choice([-1.0, 1.0], (CASES, K + 1))
    start = rng.normal(size=(CASES, DIM)) * rng.lognormal(size=(CASES, 1))
    offset = rng.normal(size=(CASES, DIM)) * rate * rng.lognormal(-1, size=(CASES, 1))
    found = jax.device_get(trial(name)(start, start + offset, x, y, rate, steps))

    assert (found["above"] <= limit.descent(np.square(offset).sum(1)) + 1e-5).all()
    assert found["moved"].max() <= limit.stability()
    assert 0 < found["loss_gap"].mean() <= limit.loss_gap()
    assert np.linalg.norm(found["gradient_gap"].mean(0)) <= limit.gradient_gap()
    if steps == 1:  # The cases come close enough to catch a bound that is far too large.
        assert found["moved"].max() > 0.4 * limit.stability()


def test_the_descent_lemma_fails_without_convexity():
    def loss(w, _):  # 1-smooth and 5-Lipschitz: −w²/2 within ±5, and straight beyond.
        return jnp.where(jnp.abs(w) <= 5, -(w**2) / 2, 12.5 - 5 * jnp.abs(w))

    end = adapt(loss, 1.0, None, steps=1, learning_rate=1.0)
    limit = bounds(lipschitz=5, smoothness=1, learning_rate=1, steps=1).descent((4 - 1) ** 2)
    assert (loss(end, None) - loss(4.0, None), limit) == (6, 4.5)


def test_the_stability_lemma_fails_when_the_support_set_picks_the_start():
    def loss(w, y):
        return jnp.mean(CONVEX["pseudo-huber"][0](w, y))

    def routed(y):
        starts = jnp.array([-10.0, 10.0])
        probe = adapt(loss, 0.0, y, steps=1, learning_rate=1.0)
        return adapt(loss, starts[jnp.argmin(abs(starts - probe))], y, steps=1, learning_rate=1.0)

    first, second = jax.jit(jax.vmap(routed))(np.float32([[-1, 1, 1], [-1, 1, -1]]))
    limit = Bounds(lipschitz=1, smoothness=1, learning_rate=1, steps=1, support_size=3)
    assert abs(first - second) > 18 > limit.stability()


class Linear:
    """Two groups of noiseless linear tasks, whose optima are known."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.centres = np.float32([[[3], [3]], [[-3], [-3]]])
        self.optima = self.centres[np.arange(6) % 2] + rng.normal(0, 0.3, (6, 2, 1))
        x = rng.normal(size=(6, 20, 2))
        y = x @ self.optima
        # One support example cannot fix two weights: the query set has to be used.
        self.tasks = Task(Batch(x[:, :1], y[:, :1]), Batch(x[:, 1:], y[:, 1:]))
        model = nn.Dense(1, use_bias=False)
        self.learner = maml(model, losses.mean_squared_error, inner_lr=0.1, test_steps=300)
        self.shapes = jax.eval_shape(self.learner.init, jax.random.key(0), Batch(x[0], y[0]))

    def params(self, weights):
        return jax.tree.map(lambda _: weights, self.shapes)

    def distance(self, params, route=None):
        key, loss = jax.random.key(0), losses.mean_squared_error
        return mean_squared_distance(self.learner, loss, params, key, self.tasks, route)


def test_the_estimate_finds_known_distances():
    linear = Linear()
    start = linear.params(np.ones((2, 1), np.float32))
    expected = np.square(linear.optima - 1).sum((1, 2)).mean()
    np.testing.assert_allclose(linear.distance(start), expected, rtol=1e-4)

    def route(params, key, support):
        return jnp.int32(support.targets[0, 0] * support.inputs[0].sum() < 0)

    chosen = jax.vmap(lambda support: route(None, None, support))(linear.tasks.support)
    clustered = Clustered(linear.params(linear.centres), start, np.zeros((2, 1)))
    expected = np.square(linear.optima - linear.centres[np.asarray(chosen)]).sum((1, 2)).mean()
    np.testing.assert_allclose(linear.distance(clustered, route), expected, rtol=1e-3)
    with pytest.raises(UserError, match="route"):
        distance_to_optimum(linear.learner, None, clustered, None, linear.tasks)
