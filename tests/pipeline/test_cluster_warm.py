import numpy as np
import pytest
from PIL import Image

import tsa_jax
from tests.toys import write_classes
from tsa_jax.data.images.labelled_batches import PooledImages
from tsa_jax.io import metrics_log, workdir
from tsa_jax.pipeline.trained import open_trained
from tsa_jax.report.summary import summarize
from tsa_jax.training.supervised import share_steps

SETTINGS = {"image_size": 8, "filters": 4, "depth": 1, "ways": 3, "shots": 2, "queries": 2}
SETTINGS |= {"warm_steps": 2, "steps": 0, "cluster_warm_steps": 9, "cluster_steps": 0}
SETTINGS |= {"clusters": 2, "cluster_tasks": 20, "signature": "moments", "inner_steps": 0}
SETTINGS |= {"episodes": 4, "controls": "single", "warm_together": False, "task_chunk": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on bright and on dark images, and the brightness of each supervised source's draws."""
    folder, seen, sample = tmp_path_factory.mktemp("mixture"), {}, PooledImages.sample
    data = [
        write_classes(folder / name, {f"c{i}": i for i in range(16)}, range(4))
        for name in ("bright", "dark")
    ]
    for path in data[1].rglob("*.png"):
        Image.open(path).point(lambda value: value // 8).save(path)

    def noting(self, split, indices):
        batch = sample(self, split, indices)
        bright = batch.inputs.max((2, 3, 4)) > 1 / 8
        seen.setdefault(self, {}).update(zip(indices, bright, strict=True))  # Padding repeats some.
        return batch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PooledImages, "sample", noting)
        results = tsa_jax.run(folder / "run", **SETTINGS | {"dataset": tuple(map(str, data))})
    return folder / "run", results, [np.mean([*groups.values()]) for groups in seen.values()]


def test_each_cluster_trains_on_its_own_images_and_the_control_on_all(run):
    _, results, (*clusters, control) = run
    assert sorted(clusters) == [0, 1] and clusters == results["usage"]["bright"]
    assert control == pytest.approx(0.5, abs=0.03)


def test_each_cluster_gets_its_own_statistics(run):
    folder, results, _ = run
    trained = open_trained(folder, {})
    stack, control = trained.params.initializations, trained.beside(workdir.CONTROL)
    variances = stack["stats"]["head"]["block0"]["var"].sum(1)
    dark, bright = (variances[np.argmax(results["usage"][name])] for name in ("dark", "bright"))
    assert 20 * dark < bright and 10 * dark < control["stats"]["head"]["block0"]["var"].sum()


def test_the_clusters_together_take_as_many_steps_as_the_control(run):
    folder, results, _ = run
    for phase in ("tsa_warm", "control_warm"):
        steps = [x["step"] for x in metrics_log.read_lines(folder) if x["phase"] == phase]
        assert steps == list(range(1, 10))
    assert "9 cluster supervised" in summarize(results)


def test_steps_are_shared_in_proportion_and_none_is_lost():
    rng = np.random.default_rng(0)
    for steps in rng.integers(0, 1000, 50):
        sizes = np.append(rng.integers(0, 4, 6) ** 3, 1)
        shares = np.array(share_steps(steps, sizes))
        assert shares.sum() == steps and not shares[sizes == 0].any()
        assert np.abs(shares - steps * sizes / sizes.sum()).max() < 1
