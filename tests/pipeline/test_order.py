"""No answer depends on the order of the examples, or on the names of their files."""

import flax.linen as nn
import jax
import numpy as np

import tsa_jax
from tests.toys import class_image, write_classes
from tsa_jax.io import model_file
from tsa_jax.pipeline import presets, trained


class Dropping(nn.Module):
    outputs: int | None = None

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dropout(0.5, deterministic=not train)(nn.Dense(16)(x.reshape(len(x), -1)))
        return nn.Dense(self.outputs)(nn.tanh(x))


def untrained(folder, **settings):
    """MAML with dropout and a linear head. Training would not change what order does to it."""
    settings |= {"method": "maml", "preset": "paper", "inner_steps": 1, "test_steps": 2}
    plan, kind = presets.resolve(settings | {"network": Dropping(), "inner_lr": 0.05})
    params = jax.jit(plan.base.init)(jax.random.key(0), plan.problem.blank_support())
    stored = model_file.as_stored(params, trained.describe(plan, kind))
    model_file.write_model(folder / "model", stored)
    return tsa_jax.load(folder / "model", network=Dropping())


def test_images_get_one_answer_in_any_order_of_files_and_classes(tmp_path):
    data = write_classes(tmp_path / "data", {f"c{i}": i for i in range(6)}, range(2))
    model = untrained(tmp_path, dataset=data, ways=2, queries=1, image_size=8)
    classes, new = {"a": 100, "b": 101}, [class_image(number, 9) for number in (100, 101, 102)]
    found = model.predict(write_classes(tmp_path / "support", classes, range(5)), new)
    backwards = {name: [class_image(classes[name], 4 - i) for i in range(5)] for name in "ba"}
    again = model.predict(backwards, new)
    assert (again.classes, again.labels) == (("b", "a"), found.labels)
    np.testing.assert_array_equal(again.probabilities[:, ::-1], found.probabilities)
    assert np.ptp(found.probabilities[:, 0]) > 0.01


def test_a_forecast_is_the_same_in_any_order_of_known_rows(tmp_path):
    model, x = untrained(tmp_path, dataset="regression"), np.linspace(-3, 3, 5)
    forwards, backwards = (model.forecast(x, np.sin(x), [0.5, 2]).mean for x in (x, x[::-1]))
    np.testing.assert_array_equal(backwards, forwards)
