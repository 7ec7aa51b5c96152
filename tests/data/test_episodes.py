import collections

import numpy as np
import pytest

from tsa_jax.core.errors import UserError
from tsa_jax.data import ImageTasks, dataset_from_arrays, draws
from tsa_jax.data.images.episodes import smallest_class
from tsa_jax.data.images.labelled_batches import LabelledImages, PooledImages


def tagged(counts=(6,) * 20, domain=0, **options):
    """Red holds the class, green the image's number in it, and blue the domain."""
    tags = np.array([(c, i, domain) for c, n in enumerate(counts) for i in range(n)], np.uint8)
    return dataset_from_arrays(np.tile(tags[:, None, None], (1, 4, 4, 1)), tags[:, 0], **options)


def tags(inputs):
    return np.moveaxis(np.rint(inputs[..., 0, 0, :] * 255).astype(int), -1, 0)


def test_distinct_draws_every_ordering_equally_often():
    values = draws.distinct(draws.keys(np.arange(24_000), "test"), 4, 3)
    counts = collections.Counter(map(tuple, values.tolist()))
    assert len(counts) == 24 and all(len(set(ordering)) == 3 for ordering in counts)
    assert min(counts.values()) > 880 and max(counts.values()) < 1120  # Four deviations.


def test_the_hash_is_splitmix64():
    assert draws.split(np.zeros(1, np.uint64), 2).tolist() == [
        [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    ]


def test_episodes_hold_distinct_images_of_the_split_under_consistent_labels():
    dataset = tagged([5 + c % 7 for c in range(20)])
    task = ImageTasks(dataset, ways=3, shots=2, queries=3).sample("test", np.arange(200))
    assert task.support.inputs.shape == (200, 6, 4, 4, 3)
    assert task.query.inputs.dtype == task.query.targets.dtype == np.float32
    inputs, targets = (np.concatenate(x, 1) for x in zip(task.support, task.query, strict=True))
    classes, numbers, _ = tags(inputs)
    np.testing.assert_array_equal(task.support.targets.sum(1), 2)
    np.testing.assert_array_equal(task.query.targets.sum(1), 3)
    for c, n, labels in zip(classes, numbers, targets.argmax(-1), strict=True):
        assert len(set(zip(c, n, strict=True))) == 15
        assert len(set(c)) == len(set(zip(c, labels, strict=True))) == 3
    seen = set(zip(classes.ravel(), numbers.ravel(), strict=True))
    assert {str(c) for c, _ in seen} == set(dataset.classes("test"))
    assert len(seen) == dataset.size("test")


def test_labels_are_independent_of_classes():
    support = ImageTasks(tagged(), queries=1).sample("val", np.arange(2000)).support
    pairs = zip(tags(support.inputs)[0].ravel(), support.targets.argmax(-1).ravel(), strict=True)
    counts = collections.Counter(pairs)
    assert len(counts) == 25 and min(counts.values()) > 330 and max(counts.values()) < 470


def test_a_task_depends_on_seed_split_and_index_alone():
    datasets = [tagged(), tagged(domain=1)]

    def sample(indices, seed=0):
        tasks = ImageTasks(datasets, queries=2, seed=seed, augment="full")
        return tasks.sample("train", np.array(indices)).query.inputs

    together = sample([9, 4, 2**40 + 1])
    np.testing.assert_array_equal(together, np.concatenate([sample([9]), sample([4, 2**40 + 1])]))
    np.testing.assert_array_equal(tags(together)[2], np.repeat([[1], [0], [1]], 10, 1))
    assert not np.array_equal(sample([4]), sample([4], seed=1))
    assert ImageTasks(datasets).domains == ("arrays", "arrays_2")


@pytest.mark.parametrize("mirror", [False, True])
def test_augmentation_is_exactly_the_stated_shifts_and_flips(mirror):
    images = np.random.default_rng(0).integers(0, 256, (80, 8, 8, 3), np.uint8)
    dataset = dataset_from_arrays(images, np.arange(80) % 20, mirror=mirror)

    def sample(augment, split="train"):
        task = ImageTasks(dataset, queries=2, augment=augment).sample(split, np.arange(20))
        return task.support.inputs.reshape(-1, 8, 8, 3), task.query.inputs.reshape(-1, 8, 8, 3)

    def moves(before, after):
        found = []
        for image, result in zip(before, after, strict=True):
            padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], "reflect" if mirror else "edge")
            found += [
                (y, x, step)
                for y, x, step in [(y, x, s) for y in range(3) for x in range(3) for s in (1, -1)]
                if np.array_equal(padded[y : y + 8, x : x + 8][:, ::step], result)
            ]
        assert len(found) == len(before)
        return set(found)

    steps = (1, -1) if mirror else (1,)
    plain, flipped, full = sample("none"), sample("flip_support"), sample("full")
    assert moves(plain[0], flipped[0]) == {(1, 1, step) for step in steps}
    np.testing.assert_array_equal(plain[1], flipped[1])
    assert len(moves(plain[1], full[1])) == 9 * len(steps)
    assert len(moves(plain[0], full[0])) > 2
    np.testing.assert_equal(sample("full", "val"), sample("none", "val"))


def test_short_classes_are_named_with_settings_that_work():
    dataset = tagged([6] * 19 + [3])
    split = next(s for s in ("train", "val", "test") if "19" in dataset.classes(s))
    tasks = ImageTasks(dataset, shots=1, queries=5)
    for action in (tasks.check, lambda: tasks.sample(split, np.arange(1))):
        with pytest.raises(UserError, match=rf"19 \(3, {split}\). Use --shots=1 --queries=2"):
            action()
    ImageTasks(dataset, shots=1, queries=2).check()
    assert smallest_class([dataset, tagged()]) == 3


def test_too_few_classes_are_counted_with_ways_that_work():
    dataset = tagged([6] * 10)
    with pytest.raises(UserError, match=r"4 train, 3 val, 3 test. Use --ways=3"):
        ImageTasks(dataset, queries=2).check()
    ImageTasks(dataset, ways=3, queries=2).check()


def test_a_mixture_needs_one_image_size():
    with pytest.raises(UserError, match="same image_size"):
        ImageTasks([tagged(), tagged(image_size=8)])


def test_labelled_batches_cover_each_domain_in_epochs():
    datasets = [tagged([3 + c % 2 for c in range(20)]), tagged([2] * 15, domain=1)]
    source = LabelledImages(datasets, batch=7, seed=0)
    batch = source.sample("train", np.arange(30))
    assert (source.num_classes, batch.targets.dtype) == (15, np.int32)
    assert batch.inputs.shape == (30, 7, 4, 4, 3)
    classes, numbers, domains = tags(batch.inputs).reshape(3, -1)
    assert domains.mean() == 0.5
    names = [(d, name) for d, dataset in enumerate(datasets) for name in dataset.classes("train")]
    assert [names[t] for t in batch.targets.ravel()] == [
        (d, str(c)) for d, c in zip(domains, classes, strict=True)
    ]
    n, drawn = datasets[0].size("train"), (100 * classes + numbers)[domains == 0].tolist()
    assert len(set(drawn[:n])) == n == len(set(drawn[n : 2 * n]))
    assert drawn[:n] != drawn[n : 2 * n]
    again = LabelledImages(datasets, batch=7, seed=0).sample("train", np.array([17]))
    np.testing.assert_array_equal(again.inputs[0], batch.inputs[17])


def test_a_tasks_classes_are_those_of_its_images():
    datasets = [tagged(), tagged([4] * 25, domain=1)]
    tasks, indices = ImageTasks(datasets, ways=3, shots=1, queries=1, seed=4), np.arange(5, 45)
    names = [(d, name) for d, dataset in enumerate(datasets) for name in dataset.classes("train")]
    classes, _, domains = tags(tasks.sample("train", indices).support.inputs).reshape(3, -1)
    assert [names[n] for n in tasks.classes("train", indices).ravel()] == [
        (d, str(c)) for d, c in zip(domains, classes, strict=True)
    ]
    assert tasks.classes("train", np.array([7])).tolist() == [
        tasks.classes("train", indices)[2].tolist()
    ]


def test_pooled_batches_draw_classes_in_proportion_and_all_their_images():
    datasets = [tagged(), tagged([4] * 25, domain=1), tagged(domain=2)]
    names = [(d, name) for d, dataset in enumerate(datasets) for name in dataset.classes("train")]
    second = len(datasets[0].classes("train"))
    source = PooledImages(datasets, np.array([[second, 2], [2, 2]]), batch=40)
    batch = source.sample("train", np.arange(100))
    classes, numbers, domains = tags(batch.inputs).reshape(3, -1)
    assert source.num_classes == 2
    assert [names[[2, second][t]] for t in batch.targets.ravel()] == [
        (d, str(c)) for d, c in zip(domains, classes, strict=True)
    ]
    assert batch.targets.mean() == pytest.approx(0.25, abs=0.03)  # Four deviations.
    assert [set(numbers[domains == d]) for d in (0, 1)] == [set(range(6)), set(range(4))]
    np.testing.assert_array_equal(source.sample("train", np.array([9])).inputs[0], batch.inputs[9])


def test_tasks_of_varied_size_are_full_tasks_with_parts_masked():
    dataset, indices, shape = tagged(), np.arange(900), {"ways": 4, "shots": 3, "queries": 2}
    source = ImageTasks(dataset, **shape, min_ways=2, min_shots=1)
    full, task = ImageTasks(dataset, **shape).sample("val", indices), source.sample("val", indices)
    for padded, whole in zip(task, full, strict=True):
        for kept, given in zip(padded[:2], whole, strict=True):
            np.testing.assert_array_equal(kept[padded.mask], given[padded.mask])
            assert not kept[~padded.mask].any()
        np.testing.assert_array_equal(padded.classes, source.classes("val", indices) >= 0)
        np.testing.assert_array_equal(padded.classes, padded.targets.any(1))
    real = task.support.classes
    np.testing.assert_array_equal(task.query.targets.sum(1), 2 * real)
    ways, shots = real.sum(1), task.support.targets.sum(1)[real].astype(int)
    np.testing.assert_allclose(np.bincount(ways) / ways.size, [0, 0, *[1 / 3] * 3], atol=0.06)
    np.testing.assert_allclose(np.bincount(shots) / shots.size, [0, *[1 / 3] * 3], atol=0.04)
    np.testing.assert_array_equal(source.sample("val", [7]).support.mask[0], task.support.mask[7])


@pytest.mark.parametrize("least", [{"min_ways": 1}, {"min_ways": 6}, {"min_shots": 2}])
def test_least_sizes_lie_within_the_full_ones(least):
    with pytest.raises(UserError, match=f"{next(iter(least))} must be from"):
        ImageTasks(tagged(), ways=5, shots=1, **least)


def test_a_pool_passes_over_padding():
    pooled = PooledImages([tagged()], np.array([[3, 1, -1], [1, -1, -1]]), batch=64)
    assert pooled.num_classes == 2
    assert set(pooled.sample("train", [0]).targets.ravel()) == {0, 1}
