"""The phases compose without a workdir."""

import numpy as np

import tsa_jax
from experiments.examples import by_hand
from tests.toys import class_image, write_classes


def test_the_example_trains_saves_and_reports(tmp_path):
    data = write_classes(tmp_path / "data", {f"c{i}": i for i in range(16)}, range(4))
    results, learner = by_hand.main(str(data), str(tmp_path / "out"), steps=2, size=8, width=8)
    assert results["mean"] > 0.7 and results["control"]["mean"] > 0.7  # Chance is a third.
    paired = np.subtract(results["per_episode"], results["control"]["per_episode"])
    assert np.isclose(results["control"]["difference"], paired.mean())
    assert f"{100 * results['mean']:.2f}" in (tmp_path / "out" / "report.html").read_text()
    model = tsa_jax.load(tmp_path / "out" / "model.safetensors", method=learner)
    support = {name: [class_image(number, 0)] for name, number in (("a", 100), ("b", 101))}
    assert model.predict(support, [class_image(101, 1), class_image(100, 1)]).labels == ["b", "a"]
