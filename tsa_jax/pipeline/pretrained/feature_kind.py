"""The inputs of an adapter: image episodes with a frozen network's features in place of pixels."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tsa_jax.core.config import Config, PartialConfig
from tsa_jax.core.errors import UserError
from tsa_jax.core.parallel import Call
from tsa_jax.data.images.capping import capped
from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.data.images.episodes import ImageTasks
from tsa_jax.data.images.feature_episodes import FeatureTasks, Rows
from tsa_jax.kinds.images.image_kind import Images
from tsa_jax.kinds.kind import SPLITS, Problem, Record
from tsa_jax.models.pretrained import features
from tsa_jax.models.pretrained.feature_cache import cached_features
from tsa_jax.models.pretrained.hub import IN_FOLDER, PUBLISHED
from tsa_jax.models.pretrained.loading import Pretrained, open_pretrained

_SIDE = 112
_IMAGES, _CLASSES = 20, 64
_TASKS_PER_DOMAIN = 300


class ImageFeatures(Images):
    """Image episodes whose inputs are cached features, for a `--network` that is pretrained."""

    def __init__(
        self, dataset: Sequence[Any], given: PartialConfig, trained: Record | None
    ) -> None:
        self._network = network = open_network(given)
        super().__init__(
            dataset, given if "image_size" in given else given.knowing(image_size=_SIDE), trained
        )
        self.facts["weights_sha256"] = network.sha256
        self._names = features.adapted_names(network.module.depth)
        size, stride = self.facts["image_size"], network.module.stride
        if not isinstance(dataset[0], str):  # Decoded already, and perhaps for a small network.
            size = max(size, _SIDE)
        self._side = max(1, round(size / stride)) * stride
        if trained:
            self._side, self._names = trained["notes"]["side"], list(trained["notes"]["features"])

    @classmethod
    def restore(cls, config: Config, notes: Record) -> Problem:
        problem, rows = super().restore(config, notes), config.ways * config.shots
        inputs = {
            name: jax.ShapeDtypeStruct((rows, *shape), np.float16)
            for name, shape in notes["features"].items()
        }
        return problem._replace(support=problem.support._replace(inputs=inputs))

    @classmethod
    def encoder(cls, config: Config, notes: Record) -> Callable[[np.ndarray], Rows]:
        network = open_network(config)

        def read(pixels: np.ndarray) -> Rows:
            records = np.stack(list(features.describe(network, pixels, notes["side"])))
            return {name: np.ascontiguousarray(records[name]) for name in notes["features"]}

        return read

    def notes(self) -> Record:
        record, network = features.layout(self._network, self._side), self._network
        source = next((x for x in PUBLISHED.values() if x.sha256 == network.sha256), None)
        return {
            "weights": {
                "repository": source and source.repository,
                "revision": source and source.revision,
                "sha256": network.sha256,
            },
            "side": self._side,
            "features": {name: list(record[name].shape) for name in self._names},
        }

    def tasks(self, config: Config, splits: Sequence[str] = SPLITS) -> ImageTasks:
        return self._tasks(config, splits, self._embed)

    def placeholder_tasks(self, config: Config) -> ImageTasks:
        def zeros(dataset: ImageDataset, split: str) -> Rows:
            record = features.layout(self._network, self._side)
            return {name: np.zeros(dataset.size(split), record[name]) for name in self._names}

        return self._tasks(config, SPLITS, zeros)

    def embedding_call(self) -> Call:
        """The program that computes the features."""
        return features.describing_call(self._network, self._side)

    def _tasks(
        self, config: Config, splits: Sequence[str], embed: Callable[[ImageDataset, str], Rows]
    ) -> ImageTasks:
        if config.augment != "none":
            raise UserError("Features are computed once, so they take no --augment. Leave it out.")
        needs = {
            "images_per_class": config.shots + config.queries,
            "classes_per_split": config.ways,
        }
        for name, least in needs.items():
            if 0 < getattr(config, name) < least:
                raise UserError(
                    f"--{name}={getattr(config, name)} is too few for {config.ways}-way tasks with "
                    f"{config.shots} shots and {config.queries} queries. Give --{name}={least}."
                )
        whole = super().tasks(config, splits)
        caps = config.images_per_class, config.classes_per_split
        names = ("ways", "shots", "queries", "seed", "min_ways", "min_shots")
        tasks = FeatureTasks(
            [capped(dataset, *caps) for dataset in whole.datasets],
            embed,
            **{name: getattr(whole, name) for name in names},
        )
        tasks.check(splits)
        return tasks

    def episode_facts(self, config: Config, split: str) -> list[Any]:
        caps = [config.images_per_class, config.classes_per_split]
        return [*super().episode_facts(config, split), caps]

    def fit(self, defaults: Record, run: PartialConfig) -> Record:
        defaults = defaults | {
            "warm_steps": 0,
            "cluster_warm_steps": 0,
            "mirror_average": False,
            "augment": "none",
            "bn_mode": "support",
            "signature": "features",
        }
        if run.preset != "fast":
            return defaults
        distinct = [d.distinct(split) for d in self.labelled for split in SPLITS]
        fewest = min(int(np.concatenate(distinct).min()), run.get("images_per_class") or 2**31)
        queries = run.get("queries", max(1, min(defaults["queries"], fewest - run.shots)))
        steps = run.get("steps") or _TASKS_PER_DOMAIN * len(self.labelled) // 4
        return defaults | {
            "queries": queries,
            "images_per_class": max(_IMAGES, run.shots + queries),
            "classes_per_split": max(_CLASSES, run.ways),
            "steps": 0 if run.clustered else steps,
            "cluster_steps": steps,
            "meta_batch": 4,
            "outer_lr": 1e-3,
            "outer_clip": 0.0,
            "val_episodes": min(run.get("episodes", 100), 100),
        }

    def _embed(self, dataset: ImageDataset, split: str) -> Rows:
        return cached_features(self._network, dataset, split, self._side, self._names)


def open_network(config: Config) -> Pretrained:
    """The frozen network that settings name, unless its weights are not the ones they ask for."""
    published, folder = PUBLISHED.get(config.network), config.weights
    wanted = config.weights_sha256 or (published.sha256 if published else "")
    which = f" whose model.safetensors has the SHA-256 {wanted}" if wanted else ""
    if config.network == IN_FOLDER and not folder:
        raise UserError(f"Give the pretrained checkpoint{which} as --network=FOLDER.")
    network = open_pretrained(folder or config.network)
    if wanted and network.sha256 != wanted:
        raise UserError(
            f"{network.name} has other weights than this run is for (SHA-256 {network.sha256}). "
            f"Give the checkpoint{which} as --network=FOLDER, or train in a new --workdir."
        )
    return network
