"""The code on the page about one's own networks and tasks runs, and does what the page says."""

import pathlib
import re

import numpy as np

import tsa_jax
from tsa_jax.models.partition import by_name

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "own-networks.md"


def test_the_page_runs_and_learns():
    page = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), page)
    learner, start, tasks, result = (page[n] for n in ("learner", "start", "tasks", "result"))
    before = tsa_jax.evaluate(learner, start, tasks, tsa_jax.accuracy, episodes=200)
    assert result.mean > before.mean + 0.15
    assert list(by_name(page["trainable"])) == ["layers.2.bias", "layers.2.kernel"]
    # On a steady slope, each of Adam's steps is about its rate.
    np.testing.assert_allclose(page["path"][:, 0], [0, 0.1, 0.2, 0.3], atol=0.005)
    np.testing.assert_allclose(page["slope"], -6, rtol=0.02)
    np.testing.assert_allclose(page["adapted"], np.arange(8))
