import numpy as np
import pytest
import scipy.stats

import tsa_jax
from tests.data.test_episodes import tagged, tags
from tests.toys import assert_trees_equal
from tsa_jax.core.errors import UserError
from tsa_jax.data import ImageTasks
from tsa_jax.data.images.feature_episodes import FeatureTasks
from tsa_jax.data.images.unequal_queries import UnequalQueries, for_scoring
from tsa_jax.pipeline.scoring import run_evaluation
from tsa_jax.report.summary import summarize


@pytest.mark.parametrize("concentration", [0.5, 2.0])
def test_a_share_has_the_beta_distribution_and_counts_keep_their_sum(concentration):
    tasks = ImageTasks(tagged([210] * 20), queries=200)
    counts = UnequalQueries(tasks, concentration).counts("test", np.arange(4000))
    assert set(counts.sum(1)) == {1000}
    beta = scipy.stats.beta(concentration, 4 * concentration)
    for edge in (10, 100, 200, 500):
        np.testing.assert_allclose((counts < edge).mean(0), beta.cdf(edge / 1000), atol=0.03)


@pytest.mark.parametrize("images", [40, 7])
def test_only_the_queries_change_and_they_repeat_only_in_small_classes(images, caplog):
    equal, indices = ImageTasks(tagged([images] * 20), shots=2, queries=5), np.arange(30)
    unequal = for_scoring(equal, 2.0, "test", 30)
    assert ("repeated" in caplog.text) == (images == 7)
    support, query = unequal.sample("test", indices)
    assert_trees_equal(support, equal.sample("test", indices).support)
    np.testing.assert_array_equal(query.targets.sum(1), unequal.counts("test", indices))
    np.testing.assert_array_equal(unequal.sample("test", [9, 3]).query.inputs, query.inputs[[9, 3]])
    for i in indices:
        known, asked = (list(zip(*tags(x.inputs[i])[:2], strict=True)) for x in (support, query))
        assert [c for c, _ in asked] == [known[label][0] for label in query.targets[i].argmax(1)]
        assert not set(known) & set(asked)
        assert len(set(asked)) == np.minimum(query.targets[i].sum(0), images - 2).sum()


def test_padded_classes_get_no_queries_and_features_follow_their_images():
    dataset, shape = tagged([30] * 20), {"queries": 4, "min_ways": 2}
    query = UnequalQueries(ImageTasks(dataset, **shape), 0.01).sample("val", np.arange(40)).query
    np.testing.assert_array_equal(query.mask.sum(1), 4 * query.classes.sum(1))
    np.testing.assert_array_equal(query.targets.sum(2), query.mask)
    assert not query.targets.sum(1)[~query.classes].any() and not query.classes.all()

    def embed(dataset, split):
        return {"number": np.tile(np.arange(30), len(dataset.classes(split)))}

    features = UnequalQueries(FeatureTasks(dataset, embed, **shape), 0.01)
    numbers = features.sample("val", np.arange(40)).query.inputs["number"]
    np.testing.assert_array_equal(numbers, tags(query.inputs)[1])


@pytest.mark.slow
def test_train_and_evaluate_score_and_record_the_same_unequal_episodes(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (400, 4, 4, 3), np.uint8)
    data = {"dataset": tsa_jax.data.dataset_from_arrays(noise, np.arange(400) % 20)}
    small = {"method": "protonet", "filters": 2, "depth": 1, "shots": 1, "queries": 2, "steps": 0}
    found = tsa_jax.run(tmp_path, **data, **small, episodes=8, query_dirichlet=2)
    assert found["config"]["query_dirichlet"] == 2 and "(Dirichlet 2)" in summarize(found)
    equal = run_evaluation(tmp_path, data | {"query_dirichlet": 0})
    assert equal["per_episode"] != found["per_episode"] and equal["task"] == "5-way 1-shot"
    assert equal["episode_set"] != found["episode_set"]
    assert run_evaluation(tmp_path, data)["per_episode"] == found["per_episode"]


def test_other_kinds_of_task_are_refused_before_training(tmp_path):
    with pytest.raises(UserError, match=r"--query_dirichlet.* only to tasks of the kind 'images'"):
        tsa_jax.run(tmp_path / "run", query_dirichlet=2)
    assert not (tmp_path / "run").exists()
