"""The code on the page about adding a learner runs, and learns."""

import pathlib
import re

import tsa_jax

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "new-learner.md"


def test_the_example_learns():
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    page = {}
    exec(code, page)
    before = tsa_jax.evaluate(
        page["learner"], page["start"], page["tasks"], tsa_jax.mean_squared_error, episodes=400
    )
    gain = tsa_jax.estimate(before.per_episode - page["result"].per_episode)
    assert gain.mean > 2 * gain.ci95
