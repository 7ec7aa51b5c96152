"""The whole job on real images."""

import zipfile

import numpy as np
import pytest

import tsa_jax

pytestmark = pytest.mark.slow


@pytest.mark.optimized
def test_predict_labels_unseen_traffic_signs_as_well_as_evaluation_says(real_data, tmp_path):
    archive = real_data / "traffic_signs.zip"
    settings = {"dataset": (str(archive),), "method": "maml", "image_size": 16, "filters": 16}
    settings |= {"warm_steps": 300, "warm_batch": 64, "steps": 0, "episodes": 60, "val_episodes": 2}
    results = tsa_jax.run(tmp_path / "run", **settings)
    assert results["mean"] - results["ci95"] > 0.5  # Chance is 0.2.

    with zipfile.ZipFile(archive) as file:
        file.extractall(tmp_path, [name for name in file.namelist() if "/test/" in name])
    classes = sorted((tmp_path / "traffic_signs" / "test").iterdir())
    model, rng, scores = tsa_jax.load(tmp_path / "run"), np.random.default_rng(0), []
    for _ in range(60):
        chosen = rng.choice(classes, 5, replace=False)
        files = {c.name: rng.choice(sorted(c.iterdir()), 11, replace=False) for c in chosen}
        support = {name: list(paths[:5]) for name, paths in files.items()}
        found = model.predict(support, [path for paths in files.values() for path in paths[5:]])
        scores.append(np.mean(np.array(found.labels) == np.repeat(list(files), 6)))
    predicted = tsa_jax.estimate(np.array(scores))
    print(f"predict: {predicted}; evaluate: {results['mean']} ± {results['ci95']}")
    assert abs(predicted.mean - results["mean"]) < 1.5 * np.hypot(predicted.ci95, results["ci95"])
