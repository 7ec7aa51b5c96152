"""Scoring a pretrained network as it is, with no run, in the shape of `results.json`."""

import dataclasses
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from tsa_jax.core.config import Config, PartialConfig
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import accuracy
from tsa_jax.data.images import unequal_queries
from tsa_jax.data.images.benchmarks import CURVES
from tsa_jax.data.images.capping import capped
from tsa_jax.data.images.catalog import is_standard, load_dataset, locate
from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.data.images.episodes import smallest_class
from tsa_jax.data.images.feature_episodes import FeatureTasks
from tsa_jax.io.results import Record
from tsa_jax.kinds.images.image_kind import Images
from tsa_jax.kinds.kind import MODEL, Scores
from tsa_jax.learners.frozen_head import frozen_head
from tsa_jax.models.pretrained import features
from tsa_jax.models.pretrained.feature_cache import cached_features
from tsa_jax.models.pretrained.loading import IMAGE_SIZE, Pretrained, open_pretrained
from tsa_jax.pipeline.pretrained import predict_scoring
from tsa_jax.pipeline.pretrained.classifier import Classifier
from tsa_jax.pipeline.request import split_datasets
from tsa_jax.pipeline.scoring import results_record
from tsa_jax.training.evaluation import estimate, evaluate

_CAPS = {"images_per_class": 40, "classes_per_split": 64}
_READING = ("class_depth", "bit_depth")
_SHAPE = ("ways", "shots", "queries", "min_ways", "min_shots")
_OTHERS = ("dataset", "data_dir", "all_test", "seed", "episodes", "task_chunk", "query_dirichlet")
_SETTINGS = (*_READING, *_SHAPE, *_OTHERS, "image_size")


def score_frozen(
    name: str | os.PathLike[str],
    split: str = "test",
    *,
    as_predict: bool = False,
    adapt: bool | None = None,
    **given: Any,
) -> Record:
    """The accuracy and the mean confidence of the frozen head on a pretrained network.

    Args:
        as_predict: Score a `Classifier` with this `adapt`, and keep the head as its baseline.
    """
    network = open_pretrained(name)
    if as_predict:
        given.setdefault("episodes", predict_scoring.EPISODES)
    config, tasks = open_tasks(network, split, **given)
    tasks.features(split)
    found = evaluate(
        frozen_head(),
        {},
        unequal_queries.for_scoring(tasks, config.query_dirichlet, split, config.episodes),
        {"accuracy": accuracy, "confidence": _confidence},
        split=split,
        episodes=config.episodes,
        seed=config.seed,
        task_chunk=config.task_chunk,
        label=f"Scoring on {split}",
    )
    if not np.isfinite(found["confidence"].per_episode).all():
        raise UserError(f"The features of {network.name} are not finite. Copy its weights again.")

    settings = {key: x for key, x in config.to_json().items() if key in (*_SETTINGS, *_CAPS)}
    heading = {
        "method": f"frozen {os.path.basename(os.path.abspath(network.name))}",
        "metric": "accuracy",
        "maximize": True,
        "task": Images.restore(config, {}).title + unequal_queries.in_title(config.query_dirichlet),
        "bn_mode": "stored",
        "split": split,
        "episodes": config.episodes,
        "config": {"network": network.name, **settings},
    }
    facts: list[Any] = [
        [dataset.fingerprint for dataset in tasks.datasets],
        [settings[key] for key in _SHAPE],
    ]
    facts += [split, config.seed, config.episodes]
    facts += [config.query_dirichlet] if config.query_dirichlet else []
    details = {"frozen": {"revision": network.revision, "sha256": network.sha256}}
    scores, confidence = {MODEL: found["accuracy"].per_episode}, found["confidence"].per_episode
    if as_predict:
        make = partial(Classifier, network=network, image_size=config.image_size, adapt=adapt)
        ours, confidence = predict_scoring.score_episodes(
            lambda support, queries: make(support).predict(queries), tasks, config, split
        )
        scores = {MODEL: ours, "frozen": scores[MODEL]}
        heading["method"] = f"{os.path.basename(os.path.abspath(network.name))} as predict"
        heading["config"] = {"network": network.name, **settings, "adapt": adapt}
    results = results_record(heading, facts, Scores(tasks.domains, scores, None, details), {})
    count = len(tasks.domains)
    results["confidence"], results["confidence_ci95"] = estimate(confidence, count)
    for i, part in enumerate(results["by_domain"].values()):
        part["confidence"], part["confidence_ci95"] = estimate(confidence[i::count])
    return results


def open_tasks(network: Pretrained, split: str, **given: Any) -> tuple[Config, FeatureTasks]:
    """The settings with their defaults, and episodes of the last block's summaries."""
    if unused := sorted(set(given) - {*_SETTINGS, *_CAPS}):
        raise UserError(f"--{unused[0]} is for a trained model. Leave it out, or give --workdir.")
    if "dataset" not in given:
        raise UserError(f"Give the images to score {network.name} on, as --dataset=NAME_OR_PATH.")
    given["dataset"] = split_datasets(given["dataset"])
    asked = PartialConfig.of({"image_size": IMAGE_SIZE} | given)
    data_dir = os.path.abspath(asked.data_dir)
    config: Config = dataclasses.replace(
        asked,
        image_size=network.side(asked.image_size),
        data_dir=data_dir,
        dataset=tuple(locate(spec, data_dir) for spec in asked.dataset),
    )
    whole = [found for spec in config.dataset for found in _load(spec, config)]
    fewest = min(smallest_class(dataset) for dataset in whole)
    fewest = min(fewest, asked.images_per_class or fewest)
    queries = asked.get("queries", max(1, min(asked.queries, fewest - asked.shots)))
    caps, needs = {}, (asked.shots + queries, asked.ways)
    for (name, usual), least in zip(_CAPS.items(), needs, strict=True):
        caps[name] = asked.get(name, max(usual, least))
        if 0 < caps[name] < least:
            raise UserError(
                f"--{name}={caps[name]} is too few for these tasks, which need {least}."
            )
    config = config.updated({"queries": queries, **caps})
    _check_ways(whole, split, config.ways)

    datasets = tuple(capped(dataset, *caps.values()) for dataset in whole)
    last = [features.after(network.module.depth)]
    embed = partial(cached_features, features.Extractor(network, config.image_size), names=last)
    shape = {name: getattr(config, name) or None for name in _SHAPE}
    tasks = FeatureTasks(datasets[0], embed, seed=config.seed, **shape)
    tasks.datasets = datasets  # Their pixels never meet, so each may have a size of its own.
    tasks.check([split])
    return config, tasks


def _load(spec: str, s: Config) -> tuple[ImageDataset, ...]:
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


def _confidence(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return jax.nn.softmax(logits).max(1).mean()
