"""Networks as people write them: dropout, switches, Flax's batch norm, state, frozen weights."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.learners.helpers import assert_close, flat, key, random_like
from tsa_jax.core.errors import UserError
from tsa_jax.models import MLP, BatchNorm, ConvNet, Model, ResNet12, as_model, from_nnx
from tsa_jax.models.model import freeze
from tsa_jax.models.partition import by_name

X = np.random.default_rng(0).normal(2, 3, (6, 4)).astype(np.float32)
ONES = np.ones((4, 64), np.float32)
COLUMN = np.float32([[5], [7]])


def linen(body, **fields):
    """A Linen module whose compact `__call__` is `body`, with attributes `fields`."""
    members = {"__call__": nn.compact(body), "__annotations__": dict.fromkeys(fields, bool)}
    return type("Net", (nn.Module,), members | fields)()


class Wrapped(nnx.Module):
    def __init__(self, layer):
        self.layer = layer


class Switched(Wrapped):
    def __call__(self, x, *, train):
        if isinstance(self.layer, nnx.BatchNorm):
            return self.layer(x, use_running_average=not train)
        return self.layer(x, deterministic=not train)


class GivenRngs(Wrapped):
    def __call__(self, x, rngs):
        return self.layer(x, deterministic=False, rngs=rngs)


def _drop(x, key):
    return x if key is None else 2 * x * jax.random.bernoulli(key, 0.5, x.shape)


DROPOUTS = {
    "train": lambda: linen(lambda self, x, train: nn.Dropout(0.5)(x, not train)),
    "training": lambda: linen(lambda _, x, training=True: nn.Dropout(0.5, (), not training)(x)),
    "deterministic": lambda: linen(
        lambda _, x, *, deterministic: nn.Dropout(0.5)(x, deterministic)
    ),
    "attribute": lambda: linen(
        lambda self, x: nn.Dropout(0.5)(x, not self.is_training), is_training=False
    ),
    "always on": lambda: linen(lambda self, x: nn.Dropout(0.5, deterministic=False)(x)),
    "unsaid": lambda: linen(lambda self, x: nn.Dropout(0.5, rng_collection="noise")(x)),
    "bare": lambda: nn.Dropout(0.5, deterministic=False),
    "nnx": lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
    "nnx nested": lambda: nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
    "nnx train": lambda: Switched(nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
    "nnx rngs": lambda: GivenRngs(nnx.Dropout(0.5)),
    "function": lambda: as_model(lambda params, x, key: _drop(x, key), {}),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_follows_the_key_and_is_off_without_one(name):
    model = as_model(DROPOUTS[name]())
    params = model.init(key(), ONES)
    np.testing.assert_array_equal(model.apply(params, ONES)[0], ONES)
    first, again, other = (model.apply(params, ONES, key=key(seed))[0] for seed in (0, 0, 1))
    assert set(np.unique(first)) == {0, 2}
    assert (first == again).all() and (first != other).any()


def test_attention_dropout_is_off_in_prediction():
    attend = functools.partial(nn.MultiHeadAttention, 1, dropout_rate=0.5, deterministic=False)
    model, x = as_model(linen(lambda self, x: attend()(x))), np.stack([X, X])
    params = random_like(jax.eval_shape(model.init, key(), x))
    plain, dropped = jax.jit(lambda: [model.apply(params, x, key=k)[0] for k in (None, key())])()
    assert_close(
        plain, linen(lambda self, x: attend(dropout_rate=0)(x)).apply({"params": params}, x)
    )
    assert np.abs(dropped - plain).max() > 0.1


def test_noise_that_cannot_be_turned_off_is_refused():
    model = as_model(linen(lambda self, x: _drop(x, self.make_rng("noise"))))
    with pytest.raises(UserError, match="`train` argument"):
        model.apply({}, ONES)


class Subclassed(nn.BatchNorm):
    def __call__(self, x):
        return super().__call__(x, use_running_average=False)


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        def layer(module, x, _):
            return nn.BatchNorm(not train, epsilon=1e-3)(x), None

        axes = {"params": 0, "batch_stats": 0}
        return nn.scan(layer, variable_axes=axes, split_rngs={"params": True}, length=1)(
            self, x, None
        )[0]


def nnx_norm(features=4, **options):
    return nnx.BatchNorm(features, epsilon=1e-3, rngs=nnx.Rngs(0), **options)


NORMS = {
    "ours": lambda: BatchNorm(scale=True),
    "not train": lambda: linen(lambda self, x, train: nn.BatchNorm(not train, epsilon=1e-3)(x)),
    "batch": lambda: linen(lambda self, x: nn.BatchNorm(epsilon=1e-3)(x, False)),
    "averages never given": lambda: nn.BatchNorm(True, epsilon=1e-3),
    "averages never trained": lambda: as_model(
        nn.BatchNorm(True, epsilon=1e-3), nn.BatchNorm(True).init(key(), X)
    ),
    "subclass": lambda: Subclassed(epsilon=1e-3),
    "remat": lambda: linen(lambda self, x: nn.remat(nn.BatchNorm)(False, epsilon=1e-3)(x)),
    "scan": Scanned,
    "nnx": lambda: nnx.Sequential(nnx_norm()),
    "nnx not train": lambda: Switched(nnx_norm()),
    "nnx averages never trained": lambda: nnx_norm(use_running_average=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_batch_norm_measures_the_real_rows_and_uses_given_statistics(name):
    model = as_model(NORMS[name]())
    padded, mask = np.insert(X, [0, 3], np.nan, 0), np.insert(np.ones(6, bool), [0, 3], False)

    def standardized(x, by):
        return (x - by.mean(0)) / jnp.sqrt(by.var(0) + 1e-3)

    @jax.jit
    def run(x):
        params = model.init(key(), x)
        outputs, stats = model.apply(params, padded, key=key(), mask=mask)

        def other_rows(x):
            return model.apply(params, X[:2] + 1, model.apply(params, x)[1])[0].sum()

        expected = jax.value_and_grad(lambda x: standardized(X[:2] + 1, x).sum())(x)
        return outputs, stats, jax.value_and_grad(other_rows)(x), expected

    outputs, stats, inductive, expected = run(X)
    assert_close(outputs[mask], standardized(X, X), 1e-4)
    assert [name.split(".")[-1] for name in by_name(stats)] == ["mean", "var"]
    assert_close(flat(stats), flat([X.mean(0), X.var(0)]), 1e-4)
    assert_close(inductive, expected, 1e-4)


def _trained_linen(module, path=()):
    averages, params = {"mean": np.float32([5]), "var": np.float32([4])}, {}
    for name in path:
        averages = {name: averages}
    return as_model(module, {"params": params, "batch_stats": averages})


def _trained_nnx(wrap):
    norm = nnx_norm(1)
    norm.mean[...], norm.var[...] = jnp.float32([5]), jnp.float32([4])
    return wrap(norm)


_plain_norm = functools.partial(nn.BatchNorm, use_bias=False, use_scale=False)
TRAINED = {
    "linen": lambda: _trained_linen(_plain_norm(True)),
    "not train": lambda: _trained_linen(
        linen(lambda self, x, train: _plain_norm(not train, name="norm")(x)), ["norm"]
    ),
    "nnx in eval mode": lambda: _trained_nnx(lambda norm: norm.eval() or norm),
    "nnx not train": lambda: _trained_nnx(Switched),
}


@pytest.mark.parametrize("name", TRAINED)
def test_given_running_statistics_are_kept(name):
    model = as_model(TRAINED[name]())
    params = model.init(key(), COLUMN)
    stats = model.apply(params, 3 * COLUMN)[1]
    for given, rng in (None, None), (None, key()), (stats, None):
        assert_close(model.apply(params, COLUMN, given, key=rng)[0], np.float32([[0], [1]]), 1e-3)


def test_a_norm_that_asks_for_the_batch_gets_it_despite_trained_averages():
    for network in _trained_linen(_plain_norm(False)), _trained_nnx(lambda norm: norm):
        model = as_model(network)
        outputs, _ = model.apply(model.init(key(), COLUMN), COLUMN)
        assert_close(outputs, np.float32([[-1], [1]]), 1e-3)


def test_other_collections_are_kept_or_asked_for():
    module = linen(lambda self, x: x + self.variable("tables", "shift", lambda: 1.0).value)
    assert as_model(module, {"params": {}, "tables": {"shift": 3.0}}).apply({}, 1.0)[0] == 4
    with pytest.raises(UserError, match="pass them all"):
        as_model(module).apply({}, 1.0)


def two_layers(rngs):
    return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx_norm(), nnx.Linear(4, 4, rngs=rngs))


@pytest.mark.parametrize(
    "factory",
    [two_layers, lambda seed: two_layers(nnx.Rngs(seed)), functools.partial(nnx.Linear, 4, 4)],
)
def test_an_nnx_factory_draws_weights_from_the_seed(factory):
    init = jax.jit(as_model(factory).init)
    first, again, other = (flat(init(key(seed), X)) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()


def test_an_nnx_instance_says_once_that_it_keeps_its_weights(caplog):
    from_nnx._say_once.cache_clear()
    module = two_layers(nnx.Rngs(0))
    model = as_model(module)
    assert_close(model.init(key(0), X), model.init(key(1), X), 0)
    assert caplog.text.count("the seed does not change them") == 1
    model.apply(model.init(key(), X), X, key=key())
    assert type(module.layers[1]) is nnx.BatchNorm and not module.layers[1].mean[...].any()


def test_nnx_parameters_are_plain_data(tmp_path):
    import orbax.checkpoint as ocp

    module = two_layers(nnx.Rngs(0))
    model = as_model(module)
    params = pickle.loads(pickle.dumps(jax.device_get(model.init(key(), X))))
    assert list(by_name(params))[:3] == ["layers.0.bias", "layers.0.kernel", "layers.1.bias"]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "params", params)
        checkpointer.wait_until_finished()
        params = checkpointer.restore(tmp_path / "params", params)
    mapped = jax.pmap(lambda p, x: model.apply(p, x)[0], in_axes=(None, 0))(params, X[None])
    assert_close(mapped[0], module(X), 1e-4)
    nnx.update(module, jax.tree.map(jnp.zeros_like, params))
    assert not module(X).any()


def test_a_model_without_the_keywords_works_but_cannot_ignore_padding():
    def centred(params, x, stats=None):
        stats = stats or {"mean": x.mean(0)}
        return x - stats["mean"], stats

    model = as_model(Model(lambda key, x: {}, centred))
    assert_close(model.apply({}, X, key=key())[0], X - X.mean(0))
    with pytest.raises(UserError, match="`mask` keyword"):
        model.apply({}, X, mask=np.arange(6) < 3)


def _weights(network):
    return random_like(jax.eval_shape(as_model(network).init, key(), X))


@pytest.mark.parametrize(
    ("make", "pattern", "left"),
    [
        (lambda: (MLP((3,), 2), _weights(MLP((3,), 2))), r"^layer|bias", ["head.kernel"]),
        (lambda: (two_layers(nnx.Rngs(0)),), lambda n: n != "layers.1.scale", ["layers.1.scale"]),
        (lambda: (lambda p, x: x * p[0] + p[1]["b"], [X[0], {"b": X[1]}]), "0", ["1.b"]),
    ],
)
def test_frozen_parameters_are_absent_but_used(make, pattern, left):
    whole, part = as_model(*make()), as_model(*make(), frozen=pattern)
    params = part.init(key(), X)
    assert list(by_name(params)) == left
    assert_close(part.apply(params, X), whole.apply(whole.init(key(), X), X))


def test_freezing_takes_only_what_fits_from_another_head():
    values = _weights(MLP((3,), 7))
    model = freeze(MLP((3,), 2), values, "kernel")
    params, other = (jax.jit(model.init)(key(seed), X) for seed in (0, 1))
    assert list(by_name(params)) == ["head.bias", "head.kernel", "layer0.bias"]
    assert (flat(params) != flat(other)).any()
    hidden = np.maximum(X @ values["layer0"]["kernel"], 0)
    assert_close(model.apply(params, X)[0], hidden @ params["head"]["kernel"])


@pytest.mark.parametrize(
    ("arguments", "pattern", "message"),
    [
        ((MLP(),), "layer", "need values"),
        ((MLP(), {"layer0": {"bias": X}}), "conv", "matches no parameter.*layer0.bias"),
        ((MLP(), {"layer0": {"bias": X}}), "(", "not a regular expression"),
        ((MLP,), None, "not its class"),
        ((lambda rngs: 3,), None, "must build an NNX module"),
    ],
)
def test_mistakes_are_named(arguments, pattern, message):
    with pytest.raises(UserError, match=message):
        as_model(*arguments, frozen=pattern)


IMAGES = np.random.default_rng(1).uniform(size=(4, 8, 8, 3)).astype(np.float32)


def test_resnet12_has_the_standard_size():
    shapes = jax.eval_shape(as_model(ResNet12()).init, key(), IMAGES)
    widths = [(3, 64), (64, 160), (160, 320), (320, 640)]
    expected = sum(10 * a * b + 18 * b * b + 8 * b for a, b in widths)
    assert sum(x.size for x in jax.tree.leaves(shapes)) == expected == 12_424_320


def test_resnet12_matches_plain_layers_and_splits_in_two():
    model = as_model(ResNet12(3, width=2))
    params = random_like(jax.eval_shape(model.init, key(), IMAGES))

    def norm(x, p):
        return jax.nn.standardize(x, (0, 1, 2), epsilon=1e-3) * p["norm_scale"] + p["norm_offset"]

    def reference(x):
        for p in (params[f"block{i}"] for i in range(4)):
            y = x
            for i in range(3):
                conv = nn.Conv(p["shortcut"].shape[1], (3, 3), use_bias=False)
                y = norm(conv.apply({"params": {"kernel": p[f"kernel{i}"]}}, y), p[f"norm{i}"])
                y = y if i == 2 else nn.leaky_relu(y, 0.1)
            x = nn.leaky_relu(y + norm(x @ p["shortcut"], p["shortcut_norm"]), 0.1)
            x = nn.max_pool(x, (2, 2), (2, 2)) if x.shape[1] > 1 else x
        return x.mean((1, 2)) @ params["head"]["kernel"] + params["head"]["bias"]

    def halves(x):
        x = as_model(ResNet12(None, 2, "map", blocks=(0, 3))).apply(params, x)[0]
        return as_model(ResNet12(3, 2, blocks=(3, 4))).apply(params, x)[0]

    whole, split, plain = jax.jit(lambda x: (model.apply(params, x)[0], halves(x), reference(x)))(
        IMAGES
    )
    assert_close([whole, split], [plain, plain], 1e-3)


def test_padded_images_change_neither_statistics_nor_gradients():
    model = as_model(ConvNet(2, filters=2, depth=1, scale=True))
    params = random_like(jax.eval_shape(model.init, key(), IMAGES))

    def score(params, x, mask):
        outputs, stats = model.apply(params, x, mask=mask)
        return jnp.square(outputs[-4:]).sum(), stats

    run = jax.jit(jax.value_and_grad(score, has_aux=True))
    padded = np.concatenate([np.full_like(IMAGES[:2], np.nan), IMAGES])
    assert_close(run(params, padded, np.arange(6) >= 2), run(params, IMAGES, None), 1e-4)
