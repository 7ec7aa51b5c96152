"""Every formulation against a network written out in lax, and what each hands to a TPU."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tsa_jax
from tsa_jax import learners
from tsa_jax.cli.main import main
from tsa_jax.core import formulations, target
from tsa_jax.core.adaptation import adapt
from tsa_jax.core.config import Config
from tsa_jax.core.mapping import map_tasks
from tsa_jax.models import ConvNet, ResNet12, as_model, layers

NET = as_model(ConvNet(None, 4, 2, "map", scale=True))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def run(fn, *args):
    return jax.jit(fn)(*args)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-9, 1e-10), actual, expected)


def in_lax(params, x):
    for p in params.values():
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, p["kernel"], (1, 1), "SAME", dimension_numbers=layout)
        x = (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-3)
        x = nn.relu(x * p["norm_scale"] + p["norm_offset"])
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return x


PARAMS = {
    f"block{i}": {
        "kernel": 0.3 * normal(i, 3, 3, channels, 4),
        "norm_scale": np.array([-1.5, -0.4, 0.6, 1.3]),
        "norm_offset": 0.3 * normal(i + 2, 4),
    }
    for i, channels in enumerate((3, 4))
}
# Three tasks of odd sizes. The second's flat images tie, and their gradient shows who won.
IMAGES = normal(5, 3, 3, 7, 5, 3)
IMAGES[1] = normal(6, 3, 1, 1, 3)
REAL = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]], bool)


def second_order(outputs, x):
    """The loss after two inner steps, and its derivatives in the start and in the images."""

    def loss(params, x):
        return jnp.sin(outputs(params, x) + normal(7, 2, 1, 1, 4)).mean()

    def adapted_loss(params, x):
        return loss(adapt(loss, params, x, steps=2, learning_rate=0.3), 0.5 * x)

    return jax.value_and_grad(adapted_loss, (0, 1))(PARAMS, x)


@functools.cache
def expected():
    one = jax.jit(functools.partial(second_order, in_lax))
    each = [one(x[real]) for x, real in zip(IMAGES, REAL, strict=True)]
    return jax.tree.map(lambda *parts: np.stack(parts), *each)


@pytest.mark.parametrize("name", ["pooled", "products"])
def test_second_derivatives_with_ties_and_padding_match_lax(name):
    def task(pair):
        x, real = pair
        rows = jnp.nonzero(real, size=2)[0]
        value, (start, images) = second_order(lambda p, x: NET.apply(p, x, mask=real)[0][rows], x)
        return value, (start, images[rows])

    padded = np.where(REAL[..., None, None, None], IMAGES, np.nan)
    with tsa_jax.formulation(name):
        assert_close(run(lambda tasks: map_tasks(task, tasks, 3), (padded, REAL)), expected())


def test_the_first_of_equals_wins_and_nan_is_kept():
    x = np.array(list(np.ndindex(3, 3, 3, 3)), np.float32).reshape(81, 2, 2, 1)
    gradient = run(jax.grad(lambda x: layers.max_pool(x, "pooled").sum()), x)
    np.testing.assert_array_equal(gradient.reshape(81, 4), np.eye(4)[x.reshape(81, 4).argmax(1)])
    odd = np.float32([np.where(np.eye(4), value, 1) for value in (np.nan, np.inf, -np.inf)])
    found = run(lambda x: layers.max_pool(x, "pooled"), odd.reshape(12, 2, 2, 1))
    np.testing.assert_array_equal(found.reshape(3, 4), odd.max(2))


def test_resnet12_is_the_same_when_pooled():
    net, x = as_model(ResNet12(None, 2, "map", blocks=(0, 1))), normal(0, 2, 2, 4, 4, 3)
    shapes = jax.eval_shape(net.init, jax.random.key(0), x[0])
    params = jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape), shapes)
    gradient = jax.value_and_grad(lambda p, x: jnp.sin(net.apply(p, x)[0]).sum())
    mapped = jax.jit(lambda x: map_tasks(lambda x: gradient(params, x), x))
    found = []
    for name in ("plain", "pooled"):
        with tsa_jax.formulation(name):
            found.append(mapped(x))
    assert_close(*found)


def maml_step(dtype=None, tasks=4):
    """The paper's second-order step, and its arguments' shapes."""
    learner = learners.maml(
        ConvNet(5, features="mean", dtype=dtype), tsa_jax.cross_entropy, bn_mode="transductive"
    )
    rows = tsa_jax.Batch(np.zeros((5, 32, 32, 3), np.float32), np.eye(5, dtype=np.float32))
    key = jax.random.key(0)
    stack = jax.tree.map(lambda x: np.stack([x] * tasks), tsa_jax.Task(rows, rows))

    def step(params, stack):
        return map_tasks(
            lambda task: jax.grad(lambda p: learner.loss(p, key, task)[0])(params), stack
        )

    return jax.jit(step).trace(jax.eval_shape(learner.init, key, rows), stack)


@functools.cache
def for_a_tpu(name, dtype=None, tasks=4):
    with jax.enable_x64(False), target.targeting("tpu"), tsa_jax.formulation(name):
        return maml_step(dtype, tasks).lower(lowering_platforms=("tpu",)).as_text()


def grouped(text):
    return set(re.findall(r"(?:feature|batch)_group_count = (\d+)", text)) - {"1"}


def test_the_default_on_a_tpu_keeps_no_float32_map_and_has_no_select_and_scatter():
    plain, default = for_a_tpu("plain", jnp.bfloat16), for_a_tpu("auto", jnp.bfloat16)
    assert "select_and_scatter" in plain and "select_and_scatter" not in default
    each_step = r"tensor<5x4x5x(?:32x32|16x16|16x2x16x2)x32x(\w+)>"
    assert "f32" in re.findall(each_step, plain)
    assert set(re.findall(each_step, default)) == {"bf16"}


def test_only_products_has_no_grouped_convolution():
    assert grouped(for_a_tpu("plain", jnp.bfloat16)) == {"4"}
    text = for_a_tpu("products")
    assert not grouped(text) and "select_and_scatter" not in text


def test_the_choice_reaches_compiled_functions_and_ends():
    apply, x = jax.jit(lambda x: NET.apply(PARAMS, x)[0]), IMAGES[0]
    assert "reduce_window" not in apply.lower(x).as_text()
    with tsa_jax.formulation("plain"), tsa_jax.formulation(None):
        assert "reduce_window" in apply.lower(x).as_text()
    with tsa_jax.formulation("products"):
        assert "stablehlo.convolution" not in apply.lower(x).as_text()
    assert formulations.current() == "cpu"
    with pytest.raises(tsa_jax.UserError, match="one of: auto, cpu"), tsa_jax.formulation("gpu"):
        pass


def test_a_run_and_a_command_take_the_choice(tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "import tsa_jax\n"
        "def make(outputs):\n"
        "    raise tsa_jax.UserError('Built as ' + tsa_jax.core.formulations.current())\n"
    )
    network, workdir = f"{tmp_path / 'net.py'}:make", tmp_path / "run"
    with pytest.raises(tsa_jax.UserError, match="Built as products"):
        tsa_jax.run(workdir, network=network, formulation="products")
    flags = [f"--workdir={workdir}", f"--network={network}", "--formulation=pooled"]
    assert main(["train", *flags]) == 1 and "Built as pooled" in capsys.readouterr().err
    assert formulations.current() == "cpu" and "formulation" not in Config().as_dict()
