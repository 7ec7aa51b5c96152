"""Tiny tasks, learners and images that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import tsa_jax
from tsa_jax import learners
from tsa_jax.models import as_model

SLOPES = {"rising": (4.0, 0.0), "falling": (-4.0, 0.0), "sideways": (0.0, 4.0)}


class Planes:
    """Linear tasks in three tight groups. It notes every index that it is asked for."""

    domains = tuple(SLOPES)

    def __init__(self):
        self.asked = []

    def sample(self, split, indices):
        self.asked += [(split, int(i)) for i in indices]
        inputs, targets = [], []
        for index in indices:
            rng = np.random.default_rng([len(split), int(index)])
            slope = np.array(SLOPES[self.domains[index % 3]]) + 0.1 * rng.normal(size=2)
            inputs.append(rng.normal(size=(48, 2)))
            targets.append(inputs[-1] @ slope[:, None])
        x, y = np.float32(inputs), np.float32(targets)
        return tsa_jax.Task(
            tsa_jax.Batch(x[:, :40], y[:, :40]), tsa_jax.Batch(x[:, 40:], y[:, 40:])
        )


def linear_maml(steps=2, rate=0.1):
    model = as_model(lambda w, x: x @ w, np.array([[0.3], [-0.2]], np.float32))
    return learners.maml(model, tsa_jax.mean_squared_error, inner_lr=rate, inner_steps=steps)


def by_first_input(params, key, support):
    """A route that a test steers through the first support input."""
    return support.inputs[0, 0].astype(jnp.int32)


def two_devices():
    """A mesh with the one axis `tasks`."""
    return jax.sharding.Mesh(jax.devices()[:2], ("tasks",))


def assert_trees_close(a, b, rtol=1e-5, atol=1e-6):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=rtol, atol=atol), a, b)


def assert_trees_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def class_image(number, example, size=8):
    """A noisy copy of the pattern of class `number`."""
    pattern = np.random.default_rng(number).uniform(40, 215, (2, 2, 3))
    noise = np.random.default_rng([number, example]).normal(0, 12, (size, size, 3))
    return np.uint8(np.clip(np.kron(pattern, np.ones((size // 2, size // 2, 1))) + noise, 0, 255))


def write_classes(folder, classes, examples):
    """Writes `folder/<name>/<example>.png` for each name and class number in `classes`."""
    for name, number in classes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for example in examples:
            Image.fromarray(class_image(number, example)).save(folder / name / f"{example}.png")
    return folder
