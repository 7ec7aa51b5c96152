import itertools
import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tsa_jax.pipeline.joint_warming import JointWarming

import tsa_jax
from tests.toys import Planes, assert_trees_equal, linear_maml, write_classes
from tsa_jax.data.images.cluster_images import ClusterImages
from tsa_jax.io.workdir import Workdir
from tsa_jax.pipeline import presets, rounds
from tsa_jax.training import loop
from tsa_jax.training.evaluation import Evaluation
from tsa_jax.training.feed import Feed

SETTINGS = {"image_size": 4, "filters": 2, "depth": 1, "ways": 2, "shots": 1, "queries": 1}
SETTINGS |= {"warm_steps": 1, "cluster_warm_steps": 24, "cluster_rounds": 3, "warm_batch": 32}
SETTINGS |= {"share_steps": "gain", "stop_each": True, "warm_muon": 0, "task_chunk": 1}
LABELS = np.arange(8) % 2
# Two validation episodes, one a cluster: at the start and after each round.
SCORES = [(0.2, 0.2), (0.8, 0.2), (0.7, 0.6), (0.6, 0.9)]


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounds")
    images = write_classes(folder / "images", {f"c{i}": i for i in range(16)}, range(4))
    plan, data = presets.resolve(SETTINGS | {"dataset": str(images)})
    return folder, plan, data.tasks(plan.config)


@pytest.fixture(scope="module")
def steered(setting):
    """Scripted rounds, then the same resumed without the last: results, candidates and draws."""
    folder, plan, tasks = setting
    one = loop.initialize(plan.base, tasks)
    starts = tsa_jax.Clustered(jax.tree.map(lambda x: np.stack([x, x]), one), one, np.zeros((2, 1)))
    seen, drawn, joint, train = [], [], [], JointWarming.train

    def validate(params):
        scores = np.array(SCORES[len(seen) % 4])
        seen.append(params)
        return Evaluation(scores.mean(), 0, scores, {}, np.arange(2))

    def noting(self, images, first, end, **options):
        drawn.append(images.sample("train", np.arange(400)).cluster.mean())
        joint.append((self, self.state, images))
        train(self, images, first, end, **options)

    def warm():
        where = {"directory": Workdir(folder, 100), "phase": "tsa_warm", "label": "Warming"}
        return rounds.warm_in_rounds(plan, tasks, starts, LABELS, validate=validate, **where)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JointWarming, "train", noting)
        whole = warm()
        shutil.rmtree(folder / "checkpoints" / "tsa_warm_round2")
        resumed = warm()
    return SimpleNamespace(whole=whole, resumed=resumed, seen=seen, drawn=drawn, first=joint[0])


def test_steps_go_to_the_cluster_that_still_gains(steered):
    assert steered.drawn[:3] == pytest.approx([0.5, 0.125, 0.875], abs=0.01)


def test_each_cluster_is_kept_at_its_own_best_round(steered):
    whole, (_, first, _, last) = steered.whole, steered.seen[:4]
    assert_trees_equal(whole.initialization(0), first.initialization(0))
    assert_trees_equal(whole.initialization(1), last.initialization(1))
    assert not np.array_equal(*(x.initializations["centre"][0] for x in (first, last)))


def test_resumed_rounds_take_the_same_course(steered):
    assert_trees_equal(steered.resumed, steered.whole)


def test_stretches_add_up_to_one_cycle(steered):
    joint, start, images = steered.first
    ends = []
    for cuts in ((0, 24), (0, 5, 24)):
        joint.state = start
        for first, end in itertools.pairwise(cuts):
            joint.train(images, first, end)
        ends.append(joint.state)
    assert_trees_equal(*ends)


def test_with_no_gain_steps_go_by_size_and_an_empty_cluster_gets_none():
    sizes, taken = np.array([3, 1, 0]), np.array([1.0, 2, 1])
    assert rounds.share_by_gain(np.array([0, -1, 0]), taken, sizes) == pytest.approx(
        [0.75, 0.25, 0]
    )
    shares = rounds.share_by_gain(np.array([1, 2, 5]), taken, sizes)  # The same gain for a step.
    assert shares == pytest.approx([0.1875 + 0.375, 0.0625 + 0.375, 0])


def test_devices_gather_the_batches_that_the_host_samples(setting, monkeypatch):
    monkeypatch.setenv("TSA_JAX_FEED", "resident")
    tasks, indices = setting[2], np.arange(jax.local_device_count())[:, None]
    classes = tasks.classes("train", np.arange(8))
    images = ClusterImages(tasks.datasets, classes, LABELS, batch=4)
    feed, expected = Feed(images, "train"), images.sample("train", indices[:, 0])
    assert feed.mode == "resident" and set(expected.cluster) == {0, 1}
    assert_trees_equal(jax.tree.map(lambda x: np.asarray(x)[:, 0], feed(indices)), expected)


def test_reclustering_moves_centroids_to_the_tasks_that_their_clusters_answer_best():
    def slope(params, key, support):
        return jnp.linalg.solve(
            support.inputs.T @ support.inputs, support.inputs.T @ support.targets
        )[:, 0]

    plan = SimpleNamespace(
        signature=lambda: slope,
        adapting_for=linear_maml,
        once=lambda name, make: make(),
        problem=SimpleNamespace(loss_fn=tsa_jax.mean_squared_error),
        config=SimpleNamespace(seed=0, task_chunk=None),
    )
    slopes = np.float32([[0, 4], [4, 0], [-4, 0], [90, 90]])
    params = tsa_jax.Clustered(
        {"weights": slopes[..., None]}, None, np.full((4, 2), 50, np.float32)
    )
    centroids, labels = rounds.recluster(plan, Planes(), params, 30)
    np.testing.assert_allclose(centroids, [*slopes[:3], [50, 50]], atol=0.1)
    assert labels.tolist() == [1, 2, 0] * 10
