import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from tsa_jax.clustering.k_means import kmeans, nearest
from tsa_jax.core.errors import UserError

KEY = jax.random.key(0)
N, D, K = 101, 6, 4  # Most tests share these shapes, and so one compilation.


def blobs(seed=0, spread=1.0):
    rng = np.random.default_rng(seed)
    labels = np.arange(N) % K
    points = rng.normal(size=(K, D))[labels] + spread * rng.normal(size=(N, D))
    return points.astype(np.float32), labels


def assert_matches_scikit_learn(points, init, max_iterations=100, run=kmeans):
    ours = run(KEY, points, K, init=init, max_iterations=max_iterations)
    theirs = KMeans(K, init=init, n_init=1, tol=0, max_iter=max_iterations)
    theirs.fit(points.astype(np.float64))
    np.testing.assert_array_equal(ours.labels, theirs.labels_)
    np.testing.assert_allclose(ours.centroids, theirs.cluster_centers_, atol=1e-5)
    np.testing.assert_allclose(ours.inertia, theirs.inertia_, rtol=1e-5)
    assert ours.iterations == theirs.n_iter_
    return ours


@pytest.mark.parametrize("seed", range(4))
def test_matches_scikit_learn_from_the_same_seeds(seed):
    points, _ = blobs(seed, spread=2)
    assert assert_matches_scikit_learn(points, points[:K]).converged
    assert not assert_matches_scikit_learn(points, points[:K], max_iterations=1).converged


def test_an_empty_cluster_is_refilled_as_in_scikit_learn():
    points, _ = blobs()
    init = points[:K].copy()
    init[2] = 1000
    assert len(np.unique(assert_matches_scikit_learn(points, init).labels)) == K
    assert len(np.unique(kmeans(KEY, points, K, init=np.full_like(init, 9)).labels)) == K


def test_overlapping_blocks_count_each_row_once(monkeypatch):
    monkeypatch.setattr("tsa_jax.clustering.points._CPU_BLOCK", 100)
    points = blobs(spread=2)[0][:97]  # A shape of its own, so that it is compiled afresh.
    assert_matches_scikit_learn(points, points[:K])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_rows_that_are_passed_over_keep_the_right_label_through_a_long_drift(seed):
    points = np.random.default_rng(seed).random((3000, 2), np.float32)
    start = points[np.argsort(points.sum(axis=1))[:K]]  # All in one corner.
    assert assert_matches_scikit_learn(points, start).iterations > 10


def test_seeding_finds_small_distant_groups():
    points = np.random.default_rng(0).normal(size=(N, D)).astype(np.float32)
    points[:3, :3] += 300 * np.eye(3)
    for seed in range(10):
        labels = kmeans(jax.random.key(seed), points, K, max_iterations=0).labels
        assert sorted(np.bincount(labels)) == [1, 1, 1, N - 3]


def test_restarts_lower_the_inertia():
    points, _ = blobs(spread=3)
    keys = jax.random.split(KEY, 30)
    once = np.array([kmeans(key, points, K, restarts=1).inertia for key in keys])
    best = np.array([kmeans(key, points, K).inertia for key in keys])
    assert best.mean() < once.mean() - 0.5 * once.std()


def test_nearly_equal_points_with_a_large_offset():
    points, truth = blobs(spread=0.1)
    points = 1000 + 0.01 * points
    result = kmeans(KEY, points, K)
    assert adjusted_rand_score(truth, result.labels) == 1
    exact = sum(points[truth == i].astype(float).var(0).sum() * sum(truth == i) for i in range(K))
    np.testing.assert_allclose(result.inertia, exact, rtol=1e-4)
    routed = jax.vmap(nearest, (0, None))(points, result.centroids)
    np.testing.assert_array_equal(routed, result.labels)


@pytest.mark.parametrize("distinct", [1, 2, K])
def test_duplicates_converge_and_stay_finite(distinct):
    points = blobs()[0][np.arange(N) % distinct]
    result = kmeans(KEY, points, K)
    assert result.converged and np.isfinite(result.centroids).all()
    assert len(np.unique(result.labels)) == distinct
    assert result.inertia < 1e-8


def test_integers_by_hand_under_jit():
    points = np.array([[0], [2], [250], [254]], np.uint8)
    result = jax.jit(kmeans, static_argnums=2)(KEY, points, 2)
    assert sorted(result.centroids[:, 0]) == [1, 252]
    assert result.inertia == 1 + 1 + 4 + 4
    assert nearest(points[1], points[np.array([2, 0])]) == 1


def sharded(devices, rows, points, **options):
    padded = np.full((devices * rows, D), np.nan, np.float32)
    padded[:N] = points
    mask = np.arange(devices * rows) < N
    run = jax.pmap(lambda x, m: kmeans(KEY, x, K, mask=m, axis_name="i", **options), "i")
    return jax.device_get(run(padded.reshape(devices, rows, D), mask.reshape(devices, rows)))


@pytest.mark.parametrize(
    ("devices", "rows", "options"),
    [(2, 51, {}), (8, 16, {}), (3, 40, {"init": np.full((K, D), 9.0)})],
    ids=["two", "one-device-all-padding", "refilling"],
)
@pytest.mark.slow
def test_sharded_points_give_the_one_device_result(devices, rows, options):
    points, _ = blobs(spread=3)
    one, many = kmeans(KEY, points, K, **options), sharded(devices, rows, points, **options)
    np.testing.assert_array_equal(many.labels.ravel()[:N], one.labels)
    assert (many.labels.ravel()[N:] == -1).all()
    assert (many.iterations == one.iterations).all()
    assert (many.centroids == many.centroids[0]).all()
    np.testing.assert_allclose(many.centroids[0], one.centroids, atol=1e-5)
    np.testing.assert_allclose(many.inertia, one.inertia, rtol=1e-5)


def test_working_memory_is_a_small_part_of_the_points():
    points = jax.ShapeDtypeStruct((10_000, 30_000), jnp.float32)
    compiled = jax.jit(functools.partial(kmeans, k=5)).lower(KEY, points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.05 * 4 * 10_000 * 30_000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": N + 1}, f"{N + 1} clusters from {N} points"),
        ({"k": 0}, "k must be"),
        ({"k": 2.5}, "k must be"),
        ({"restarts": 0}, "restarts must be"),
        ({"points": np.zeros(N)}, "matrix"),
        ({"points": np.zeros((0, D))}, "from 0 points"),
        ({"init": np.zeros((K + 1, D))}, "init must have shape"),
        ({"init": np.float32([[np.inf] * D] + [[0] * D] * (K - 1))}, "NaN, infinity"),
        ({"mask": np.ones(3)}, "mask must"),
        ({"mask": np.arange(N) < 2}, "from 2 points"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(UserError, match=message):
        kmeans(**{"key": KEY, "points": blobs()[0], "k": K, **change})


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_values_that_are_not_finite_are_refused(value):
    points, _ = blobs()
    points[7, 2] = value
    with pytest.raises(UserError, match="NaN, infinity"):
        kmeans(KEY, points, K)


def test_misuse_under_jit_and_in_routing_is_named():
    with pytest.raises(UserError, match="static"):
        jax.jit(kmeans)(KEY, blobs()[0], K)
    with pytest.raises(UserError, match="vmap"):
        nearest(np.zeros((K, D)), np.zeros((K, D)))
