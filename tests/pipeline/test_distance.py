import jax
import numpy as np
import pytest

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Clustered
from tsa_jax.io import model_file, workdir
from tsa_jax.io.model_file import write_model
from tsa_jax.io.results import write_record
from tsa_jax.pipeline import distance, presets, trained

# With no hidden layer the model is a line, so each task's optimum is a least-squares fit.
LINE = {"preset": "paper", "hidden": (), "inner_lr": 0.05, "inner_clip": 0.0, "clusters": 1}


def store(folder, **settings):
    """A run whose first phase, control and TSA start at weights of 0, 1 and 2."""
    plan, data = presets.resolve(settings)
    shapes, about = plan.shapes(), trained.describe(plan, data)

    def filled(value, *stack):
        return jax.tree.map(lambda x: np.full((*stack, *x.shape), value, np.float32), shapes)

    last = Clustered(filled(2, 1), filled(0), np.zeros((1, 2), np.float32))
    write_record(folder / workdir.SETTINGS, about)
    write_model(folder / workdir.FIRST_PHASE, model_file.as_stored(filled(0), about))
    write_model(folder / workdir.CONTROL, model_file.as_stored(filled(1), about))
    model = last if plan.config.clustered else filled(0)
    write_model(folder / workdir.MODEL, model_file.as_stored(model, about))
    return data.tasks(plan.config)


def test_distances_match_least_squares(tmp_path):
    tasks = store(tmp_path, **LINE, control=True)
    found = distance.distances(tmp_path, episodes=2, steps=300)
    parts = zip(*tasks.sample("val", np.arange(6)), strict=True)
    x, y = (np.concatenate(pair, 1)[..., 0] for pair in parts)
    optima = np.array([np.polyfit(*task, 1) for task in zip(x, y, strict=True)])
    exact = [np.square(optima - start).sum(1) for start in range(3)]

    assert list(found["models"]) == ["maml", "control", "tsa_maml"]
    for model, squares in zip(found["models"].values(), exact, strict=True):
        assert model["mean"] == pytest.approx(squares.mean(), rel=1e-3)
        domain = model["by_domain"][tasks.domains[1]]
        assert domain["mean"] == pytest.approx(squares[1::3].mean(), rel=1e-3)
    assert found["difference"]["mean"] == pytest.approx((exact[2] - exact[1]).mean(), rel=1e-3)
    assert "tsa_maml minus control" in distance.describe(found)
    write_record(tmp_path / "distances.json", found)


def test_runs_without_a_distance_are_refused(tmp_path):
    with pytest.raises(UserError, match="holds no run"):
        distance.distances(tmp_path, episodes=2, steps=1)
    store(tmp_path, method="matching_net")
    with pytest.raises(UserError, match="matching_net does not descend"):
        distance.distances(tmp_path, episodes=2, steps=1)
    store(tmp_path, **{**LINE, "inner_lr": 5.0}, method="maml")
    with pytest.raises(UserError, match="diverged on 6 of 6"):
        distance.distances(tmp_path, episodes=2, steps=300)
