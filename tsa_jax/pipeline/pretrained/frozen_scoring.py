"""Scoring a pretrained network as it is, with no run, in the shape of `results.json`."""

import hashlib
import json
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from tsa_jax.core.config import check_setting, fields
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import accuracy, mean_over
from tsa_jax.core.settings import Settings
from tsa_jax.core.types import PyTree, Task
from tsa_jax.data.images import unequal_queries
from tsa_jax.data.images.benchmarks import CURVES
from tsa_jax.data.images.capping import capped
from tsa_jax.data.images.catalog import is_standard, load_dataset, locate
from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.data.images.episodes import smallest_class
from tsa_jax.data.images.feature_episodes import FeatureTasks
from tsa_jax.io.results import FORMAT_VERSION, Record
from tsa_jax.learners import frozen_head
from tsa_jax.models.pretrained import features
from tsa_jax.models.pretrained.feature_cache import cached_features
from tsa_jax.models.pretrained.loading import IMAGE_SIZE, Pretrained, load_pretrained
from tsa_jax.pipeline.request import split_datasets
from tsa_jax.training.evaluation import estimate
from tsa_jax.training.task_mapper import map_over_tasks
from tsa_jax.version import VERSION

_CAPS = {"images_per_class": 40, "classes_per_split": 64}
_READING = ("class_depth", "bit_depth")
_SHAPE = ("ways", "shots", "queries", "min_ways", "min_shots")
_OTHERS = ("dataset", "data_dir", "all_test", "seed", "episodes", "task_chunk", "query_dirichlet")
_SETTINGS = (*_READING, *_SHAPE, *_OTHERS, "image_size")


def score_frozen(name: str | os.PathLike[str], split: str = "test", **given: Any) -> Record:
    """The accuracy and the mean confidence of the frozen head on a pretrained network."""
    network = load_pretrained(name)
    config, tasks = open_tasks(network, split, **given)
    domains, count = tasks.domains, config.episodes * len(tasks.domains)
    scored = unequal_queries.for_scoring(tasks, config.query_dirichlet, split, config.episodes)
    tasks.features(split)
    collect = map_over_tasks(_episode, config.task_chunk)
    found = np.asarray(collect({}, scored, split, count, config.seed, f"Scoring on {split}"), float)
    if not np.isfinite(found).all():
        raise UserError(f"The features of {network.name} are not finite. Copy its weights again.")

    def figures(rows: np.ndarray, strata: int = 1) -> Record:
        confidence, ci95 = estimate(rows[:, 1], strata)
        sure = {"confidence": confidence, "confidence_ci95": ci95}
        return estimate(rows[:, 0], strata)._asdict() | sure

    facts = [dataset.fingerprint for dataset in tasks.datasets], [config[key] for key in _SHAPE]
    unequal = [config.query_dirichlet] * bool(config.query_dirichlet)
    content = json.dumps([*facts, split, config.seed, config.episodes, *unequal]).encode()
    spans = [(config[f"min_{key}"], config[key]) for key in ("ways", "shots")]
    ways, shots = (f"{low} to {high}" if 0 < low < high else high for low, high in spans)
    return {
        "format_version": FORMAT_VERSION,
        "method": f"frozen {os.path.basename(os.path.abspath(network.name))}",
        "metric": "accuracy",
        "maximize": True,
        "task": f"{ways}-way {shots}-shot{unequal_queries.in_title(config.query_dirichlet)}",
        "bn_mode": "stored",
        "split": split,
        "episodes": config.episodes,
        "episode_set": hashlib.sha256(content).hexdigest()[:16],
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "backend": jax.default_backend(),
        "versions": {"tsa_jax": VERSION, "jax": jax.__version__},
        "config": {"network": network.name, **config, "dataset": list(config.dataset)},
        "frozen": {"revision": network.revision, "sha256": network.sha256},
        **figures(found, len(domains)),
        "by_domain": {name: figures(found[i :: len(domains)]) for i, name in enumerate(domains)},
        "per_episode": found[:, 0].tolist(),
    }


def open_tasks(network: Pretrained, split: str, **given: Any) -> tuple[Settings, FeatureTasks]:
    """The settings with their defaults, and episodes of the last block's summaries."""
    if idle := sorted(set(given) - {*_SETTINGS, *_CAPS}):
        raise UserError(f"--{idle[0]} is for a trained model. Leave it out, or give --workdir.")
    if "dataset" not in given:
        raise UserError(f"Give the images to score {network.name} on, as --dataset=NAME_OR_PATH.")
    given["dataset"] = split_datasets(given["dataset"])
    given = {name: check_setting(name, value) for name, value in given.items()}
    s: Record = {name: fields()[name].default for name in _SETTINGS}
    s |= {"image_size": IMAGE_SIZE, **given}
    s["image_size"], s["data_dir"] = network.side(s["image_size"]), os.path.abspath(s["data_dir"])
    s["dataset"] = tuple(locate(spec, s["data_dir"]) for spec in s["dataset"])
    whole = [found for spec in s["dataset"] for found in _load(spec, Settings(s))]
    fewest = min(smallest_class(dataset) for dataset in whole)
    fewest = min(fewest, given.get("images_per_class") or fewest)
    s["queries"] = given.get("queries", max(1, min(s["queries"], fewest - s["shots"])))
    needs = s["shots"] + s["queries"], s["ways"]
    for (name, usual), least in zip(_CAPS.items(), needs, strict=True):
        s[name] = given.get(name, max(usual, least))
        if 0 < s[name] < least:
            raise UserError(f"--{name}={s[name]} is too few for these tasks, which need {least}.")
    _check_ways(whole, split, s["ways"])
    datasets = tuple(capped(x, s["images_per_class"], s["classes_per_split"]) for x in whole)
    last = [features.after(network.module.depth)]
    embed = partial(cached_features, network, size=s["image_size"], names=last)
    shape = {name: s[name] or None for name in _SHAPE}
    tasks = FeatureTasks(datasets[0], embed, seed=s["seed"], **shape)
    tasks.datasets = datasets  # Their pixels never meet, so each may have a size of its own.
    tasks.check([split])
    return Settings(s), tasks


def _load(spec: str, s: Settings) -> tuple[ImageDataset, ...]:
    """A standard dataset is read at its standard size, as published figures have it."""
    if spec in CURVES:
        raise UserError(f"A pretrained network takes images, and {spec} has none.")
    return load_dataset(
        spec,
        data_dir=s.data_dir,
        image_size=None if is_standard(spec) else s.image_size,
        min_classes=s.ways,
        all_test=s.all_test,
        class_depth=s.class_depth or None,
        bit_depth=s.bit_depth or None,
    )


def _check_ways(datasets: Sequence[ImageDataset], split: str, ways: int) -> None:
    for dataset in datasets:
        if (count := len(dataset.classes(split))) < ways:
            raise UserError(
                f"{dataset.name} has {count} {split} classes, too few for {ways}-way tasks. Use "
                "fewer --ways, or score all its classes with --all_test."
            )


def _episode(params: PyTree, key: jax.Array, task: Task) -> jax.Array:
    logits = frozen_head.logits(frozen_head.fit(task.support), task.query.inputs)
    metrics = accuracy, lambda logits, targets: jax.nn.softmax(logits).max(1).mean()
    return jax.numpy.stack([mean_over(metric, logits, task.query) for metric in metrics])
