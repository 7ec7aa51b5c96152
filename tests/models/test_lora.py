"""Low-rank adapters against merged kernels and finite differences, and under the learners."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

import tsa_jax
from tests.toys import Planes, assert_trees_close
from tests.training.test_constants import sizes_of_programs
from tsa_jax import Batch, Task, UserError, cross_entropy, learners, mean_squared_error
from tsa_jax.models import Model, as_model, lora
from tsa_jax.models.partition import by_name, map_by_name

KEY = jax.random.key(0)
X = np.float32(np.random.default_rng(0).normal(size=(6, 4)))


class Layers(nn.Module):
    hidden: int = 5
    outputs: int = 3

    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(nn.Dense(self.hidden, name="first")(x))
        return nn.Dense(self.outputs, name="last")(x)


class Convolution(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Conv(7, (3, 3))(x.reshape(-1, 2, 1, 2)).mean((1, 2))


class Tied(nn.Module):
    """One layer is called twice, and another's kernel is also read directly."""

    @nn.compact
    def __call__(self, x):
        twice, encoder = nn.Dense(4, name="twice"), nn.Dense(3, name="encoder")
        x = jnp.tanh(encoder(twice(jnp.tanh(twice(x)))))
        return x @ encoder.variables["params"]["kernel"].T


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(4)(x)), None


class Transformed(nn.Module):
    @nn.compact
    def __call__(self, x):
        x, _ = nn.remat(Cell)(name="remat")(x, None)
        x, _ = nn.jit(Cell)(name="jit")(x, None)
        shared = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False}, length=2)
        stacked = nn.scan(Cell, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return stacked(name="stacked")(shared(name="shared")(x, None)[0], None)[0]


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(5)(x))
        return nn.Dense(3)(nn.Dropout(0.5)(jnp.tanh(x), deterministic=not train))


def linen(module):
    return module, as_model(module).init(KEY, X)


def in_nnx():
    rngs = nnx.Rngs(1)
    return nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), jnp.tanh, nnx.Linear(5, 3, rngs=rngs)), None


def plain():
    params = {"weight": X[:4], "bias": X[:1], "counts_weight": np.ones((1, 4), np.int32)}
    return lambda p, x: jnp.tanh(x @ p["weight"] + p["bias"]) * p["counts_weight"], params


def one_array_under_two_names():
    params = as_model(Layers(4, 4)).init(KEY, X)
    return Layers(4, 4), {"first": params["first"], "last": params["first"]}


def copied_kernels():
    """`squeeze` returns a tracer as it is, but copies an array."""
    network, weights = linen(Layers())
    return lambda p, x: network.apply({"params": jax.tree.map(jnp.squeeze, p)}, x), weights


def own_model():
    def apply(params, x, stats=None):
        return jnp.tanh(x @ params["kernel"]), {}

    return Model(lambda key, x: {"kernel": jax.random.normal(key, (4, 3))}, apply), None


# Each network, and the rows and columns of its adapters' products.
NETWORKS = {
    "dense": (lambda: linen(Layers()), {"first.kernel": (4, 5), "last.kernel": (5, 3)}),
    "no weights": (lambda: (Layers(), None), {"first.kernel": (4, 5), "last.kernel": (5, 3)}),
    "conv": (lambda: linen(Convolution()), {"Conv_0.kernel": (9, 14)}),
    "tied": (lambda: linen(Tied()), {"encoder.kernel": (4, 3), "twice.kernel": (4, 4)}),
    "one array": (one_array_under_two_names, {"first.kernel": (4, 4), "last.kernel": (4, 4)}),
    "copied": (copied_kernels, {"first.kernel": (4, 5), "last.kernel": (5, 3)}),
    "transformed": (
        lambda: linen(Transformed()),
        {f"{name}.Dense_0.kernel": (4, 4) for name in ("remat", "jit", "shared")}
        | {"stacked.Dense_0.kernel": (8, 4)},
    ),
    "noisy": (lambda: linen(Noisy()), {"Dense_0.kernel": (4, 5), "Dense_1.kernel": (5, 3)}),
    "nnx": (in_nnx, {"layers.0.kernel": (4, 5), "layers.2.kernel": (5, 3)}),
    "equinox": (
        lambda: (eqx.nn.MLP(4, 3, 5, 1, key=KEY), None),
        {"layers.0.weight": (5, 4), "layers.1.weight": (3, 5)},
    ),
    "function": (plain, {"weight": (4, 4)}),
    "model": (own_model, {"kernel": (4, 3)}),
}


def randomized(adapters):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), adapters)


def merged(weights, adapters):
    def merge(name, kernel):
        if name not in adapters:
            return kernel
        product, kernel = adapters[name]["a"] @ adapters[name]["b"], np.asarray(kernel)
        lengths = np.linalg.norm(kernel.reshape(product.shape), axis=0)
        return kernel + np.sqrt(np.mean(lengths**2)) * product.reshape(kernel.shape)

    return map_by_name(merge, weights)


@pytest.mark.parametrize("name", NETWORKS)
def test_it_starts_as_the_network_and_equals_a_merged_kernel(name):
    build, shapes = NETWORKS[name]
    network, params = build()
    base, model = as_model(network, params), lora(network, params, rank=2)
    weights, start = base.init(KEY, X), jax.jit(model.init)(jax.random.key(5), X)
    wanted = {path: {"a": (rows, 2), "b": (2, columns)} for path, (rows, columns) in shapes.items()}
    assert jax.tree.map(jnp.shape, start) == wanted
    ours, theirs, adapters = jax.jit(model.apply), jax.jit(base.apply), randomized(start)
    assert_trees_close(ours(start, X), theirs(weights, X))
    assert_trees_close(ours(adapters, X), theirs(merged(weights, adapters), X), atol=1e-5)
    assert not np.allclose(ours(adapters, X)[0], ours(start, X)[0], atol=0.01)


def test_dropout_padding_and_given_statistics_reach_the_network():
    network, weights = linen(Noisy())
    base, model = as_model(network), lora(network, weights)
    adapters = randomized(model.init(KEY, X))
    usual, stats = model.apply(adapters, X)
    other = jax.tree.map(lambda x: x + 1, stats)
    for options in {"key": KEY}, {"mask": np.arange(6) < 4}, {"stats": other}:
        found = model.apply(adapters, X, **options)
        assert_trees_close(found, base.apply(merged(weights, adapters), X, **options), atol=1e-5)
        assert not np.allclose(found[0][:4], usual[:4], atol=0.01)


def test_trained_running_averages_are_kept():
    variables = Noisy().init(KEY, X, False)
    variables["batch_stats"] = jax.tree.map(lambda x: x + 0.5, variables["batch_stats"])
    model = lora(Noisy(), variables)
    assert_trees_close(model.apply(model.init(KEY, X), X)[0], Noisy().apply(variables, X, False))


def test_a_dense_layer_builds_no_kernel_for_a_task():
    network, weights = linen(Layers(hidden=50))
    model = lora(network, weights, rank=2, where="first")
    gradient = jax.grad(lambda adapters: model.apply(adapters, X)[0].sum())
    steps = jax.make_jaxpr(gradient)(model.init(KEY, X)).eqns
    assert (4, 50) not in {x.aval.shape for step in steps for x in step.outvars}


def test_a_kernel_of_zeros_can_learn():
    model = lora(lambda p, x: x @ p["kernel"], {"kernel": np.zeros((4, 3), np.float32)})
    assert np.all(model.apply(randomized(model.init(KEY, X)), X)[0] != 0)


def test_where_chooses_kernels_and_lists_them_if_it_matches_none():
    network, weights = linen(Layers())
    for where in "^last", lambda path: "first" not in path:
        assert list(lora(network, weights, where=where).init(KEY, X)) == ["last.kernel"]
    listed = r"matches no kernel.* first\.kernel, last\.kernel$"
    with pytest.raises(UserError, match=listed):
        lora(network, weights, where="bias")
    with pytest.raises(UserError, match=listed):
        lora(network, where="query").init(KEY, X)
    with pytest.raises(UserError, match="not a regular expression"):
        lora(network, weights, where="*.kernel")


@pytest.mark.parametrize("rank", [0, 1.5, None])
def test_a_bad_rank_is_refused(rank):
    with pytest.raises(UserError, match="rank must be"):
        lora(Layers(), rank=rank)


def test_the_second_order_meta_gradient_matches_finite_differences():
    """`Tied` has a kernel that is merged and one whose adapter runs beside it."""
    with jax.enable_x64():
        x, weights = np.float64(X), jax.tree.map(np.float64, linen(Tied())[1])
        model, task = lora(Tied(), weights, rank=2), Task(Batch(x, x[::-1]), Batch(-x, x**2))
        start, unravel = ravel_pytree({"weights": randomized(model.init(KEY, x))})

        def loss(flat, **options):
            maml = learners.maml(model, mean_squared_error, inner_lr=0.2, inner_steps=2, **options)
            return maml.loss(unravel(flat), KEY, task)[0]

        losses, nudges = jax.jit(jax.vmap(loss)), 1e-6 * np.eye(len(start))
        expected = (losses(start + nudges) - losses(start - nudges)) / 2e-6
        np.testing.assert_allclose(jax.jit(jax.grad(loss))(start), expected, rtol=1e-6, atol=1e-8)
        first_order = jax.jit(jax.grad(lambda flat: loss(flat, first_order=True)))(start)
        assert not np.allclose(first_order, expected, rtol=0.01)


LEARNERS = {
    "maml": lambda model: learners.maml(model, cross_entropy, inner_lr=0.1, inner_steps=1),
    "fomaml": lambda model: learners.fomaml(model, cross_entropy, inner_lr=0.1, inner_steps=1),
    "anil": lambda model: learners.anil(model, nn.Dense(3), cross_entropy, inner_steps=1),
    "meta_sgd": lambda model: learners.meta_sgd(model, cross_entropy),
    "maml_plus_plus": lambda model: learners.maml_plus_plus(model, cross_entropy, inner_steps=1),
    "imaml": lambda model: learners.imaml(model, cross_entropy, inner_steps=2, cg_steps=1),
    "cavia": lambda model: learners.cavia(nn.Dense(3), cross_entropy, body=model),
    "reptile": lambda model: learners.reptile(model, cross_entropy, inner_steps=2, test_steps=2),
    "proto_maml": lambda model: learners.proto_maml(model, inner_steps=1),
    "protonet": learners.protonet,
    "matching_net": learners.matching_net,
    "r2d2": lambda model: learners.r2d2(model, cross_entropy, penalty=1.0),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_a_learner_meta_learns_the_adapters(name):
    labels = np.eye(3, dtype=np.float32)[np.arange(6) % 3]
    task = Task(Batch(X, labels), Batch(X + 0.5 * X[::-1], labels))
    learner = LEARNERS[name](lora(*linen(Layers()), rank=2))
    start, adam = jax.jit(learner.init)(KEY, task.support), optax.adam(0.02)

    @jax.jit
    def step(params, state):
        (loss, metrics), grads = jax.value_and_grad(learner.loss, has_aux=True)(params, KEY, task)
        # Only the adapters move, so that a head or a temperature cannot take the credit.
        grads = map_by_name(lambda path, g: g * (".kernel." in path and "weights" in path), grads)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(params, updates), state, metrics.get("task_loss", loss)

    params, state, first = step(start, adam.init(start))
    for _ in range(40):
        params, state, last = step(params, state)
    assert last < 0.9 * first


@pytest.mark.slow
def test_tsa_gives_each_cluster_an_adapter_on_eight_devices():
    tasks, adam, budget = Planes(), optax.adam(0.05), {"steps": 60, "meta_batch": 24}
    model = lora(nn.Dense(1), rank=1)  # Its weights are first made inside a trace.
    maml = learners.maml(model, mean_squared_error, inner_lr=0.01, inner_steps=1)
    start = tsa_jax.initialize(maml, tasks)

    def signature(params, key, support):
        return support.inputs.T @ support.targets[:, 0]

    route = learners.route_by_centroid(signature)
    clustering = tsa_jax.cluster_tasks(maml, start, tasks, signature, clusters=3, count=48)
    update = tsa_jax.cluster_update(maml, route, adam)
    params = tsa_jax.train(update, clustering.params, tasks, **budget)
    shapes = jax.tree.map(np.shape, by_name(params.initializations))
    assert shapes == {"weights.kernel.a": (3, 2, 1), "weights.kernel.b": (3, 1, 1)}
    single = tsa_jax.train(tsa_jax.meta_update(maml, adam), start, tasks, **budget)
    ours, theirs = (
        tsa_jax.evaluate(learner, trained, tasks, mean_squared_error, episodes=8).mean
        for learner, trained in ((learners.tsa(maml, route), params), (maml, single))
    )
    assert jax.device_count() == 8 and ours < 0.3 * theirs


@pytest.mark.parametrize("given", [True, False])
def test_programs_do_not_hold_the_frozen_weights(given):
    network = Layers(hidden=50_000, outputs=1)  # The weights would be 1.6 MB of text.
    weights = jax.device_get(as_model(network).init(KEY, X[:, :2])) if given else None
    maml = learners.maml(lora(network, weights), mean_squared_error, inner_steps=1)
    assert max(sizes_of_programs(maml, Planes(), mean_squared_error)) < 200_000
