"""Equinox modules as networks."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import tsa_jax
from tests.toys import assert_trees_close, assert_trees_equal
from tsa_jax import Batch, Task, UserError, learners, mean_squared_error
from tsa_jax.models import as_model
from tsa_jax.models.partition import by_name

KEY = jax.random.key(0)
X = np.float32(np.random.default_rng(0).normal(size=(6, 4)))


def mlp(seed=0, inputs=4):
    return eqx.nn.MLP(inputs, 1, 5, 1, jnp.tanh, key=jax.random.key(seed))


class Mixed(eqx.Module):
    """It has leaves that are not parameters, takes a dict, and needs a key."""

    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    order: jax.Array
    power: int = 2

    def __call__(self, inputs, key):
        first, _ = jax.random.split(key)
        return self.dropout(self.linear(inputs["x"][self.order]) ** self.power, key=first)


def mixed():
    return Mixed(eqx.nn.Linear(4, 30, key=KEY), eqx.nn.Dropout(0.5), jnp.array([3, 1, 0, 2]))


def test_the_parameters_are_the_floating_point_arrays_and_rows_are_mapped():
    module = mixed()
    model = as_model(module)
    params = model.init(KEY, {"x": X})
    assert list(by_name(params)) == ["linear.bias", "linear.weight"]
    expected = (X[:, [3, 1, 0, 2]] @ module.linear.weight.T + module.linear.bias) ** 2
    assert_trees_close(jax.jit(model.apply)(params, {"x": X})[0], expected)


def test_each_row_and_each_key_drops_other_units_unless_the_module_is_in_inference_mode():
    model, inputs = as_model(mixed()), {"x": np.ones((2, 4), np.float32)}
    params = model.init(KEY, inputs)
    kept = [model.apply(params, inputs, key=jax.random.key(i))[0] != 0 for i in (0, 0, 1)]
    assert_trees_equal(kept[0], kept[1])
    assert np.any(kept[0] != kept[2]) and np.any(kept[0][0] != kept[0][1])
    assert np.all(as_model(eqx.nn.inference_mode(mixed())).apply(params, inputs, key=KEY)[0] != 0)


def test_an_inference_argument_is_set_and_an_optional_key_is_left_out_of_prediction():
    class Switched(eqx.Module):
        def __call__(self, x, inference, *, key=None):
            return jnp.array([inference, key is None])

    apply = as_model(Switched()).apply
    assert np.all(apply({}, X)[0]) and not np.any(apply({}, X, key=KEY)[0])


def test_other_weights_and_frozen_ones():
    model = as_model(mlp(0), mlp(1), frozen=r"^layers\.0\.")
    params = model.init(KEY, X)
    assert list(by_name(params)) == ["layers.1.bias", "layers.1.weight"]
    assert_trees_close(model.apply(params, X)[0], jax.vmap(mlp(1))(X))
    assert list(as_model(mlp(), frozen="weight").init(KEY, X)["layers"]["0"]) == ["bias"]


def test_mamls_meta_gradient_is_the_one_written_in_equinox():
    support, query = Batch(X, X[:, :1]), Batch(-X, X[:, 1:2])

    def loss(module, batch):
        return mean_squared_error(jax.vmap(module)(batch.inputs), batch.targets)

    def after_a_step(module):
        updates = jax.tree.map(lambda g: -0.1 * g, eqx.filter_grad(loss)(module, support))
        return loss(eqx.apply_updates(module, updates), query)

    maml = learners.maml(mlp(), mean_squared_error, inner_lr=0.1, inner_steps=1)
    gradient = jax.jit(jax.grad(maml.loss, has_aux=True))
    ours, _ = gradient(maml.init(KEY, support), KEY, Task(support, query))
    theirs = eqx.filter_jit(eqx.filter_grad(after_a_step))(mlp())
    assert_trees_close(by_name(ours["weights"]), by_name(theirs))


def test_a_stateful_layer_is_refused():
    module = eqx.nn.Sequential([mlp(), eqx.nn.BatchNorm(1, "batch", mode="batch")])
    with pytest.raises(UserError, match=r"stateful layers.*in layers\.1\..*Use GroupNorm"):
        as_model(module)


@pytest.mark.slow
def test_a_run_trains_saves_and_opens_a_module(tmp_path):
    module = mlp(inputs=1)
    small = {"method": "maml", "steps": 3, "episodes": 2, "val_episodes": 2, "validations": 1}
    tsa_jax.run(tmp_path, network=module, **small)
    stored = load_file(tmp_path / "model.safetensors")
    assert set(stored) == {f"weights.layers.{i}.{x}" for i in (0, 1) for x in ("weight", "bias")}
    assert np.any(stored["weights.layers.0.weight"] != module.layers[0].weight)
    assert_trees_equal(by_name(tsa_jax.load(tmp_path, network=module).params), stored)


@pytest.mark.slow
def test_equinox_is_not_imported_for_other_networks():
    code = "import sys, tsa_jax; tsa_jax.models.as_model(lambda p, x: x, {}); "
    subprocess.run([sys.executable, "-c", code + "assert 'equinox' not in sys.modules"], check=True)
