"""Labelling one's own images with a trained model."""

import functools
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import PyTree
from tsa_jax.data.images import queries
from tsa_jax.data.images.bit_depth import check_bit_depth
from tsa_jax.data.readers.support import Support, decode_support, support_examples
from tsa_jax.kinds.images import blocks
from tsa_jax.kinds.images.image_kind import Images
from tsa_jax.kinds.images.labelling import Labeller
from tsa_jax.pipeline.forecasting import Forecast, forecast
from tsa_jax.pipeline.protocols import PROTOCOLS
from tsa_jax.pipeline.trained import Trained, open_trained

_FEATURE_BLOCK = 2048  # An adapter holds no activations but a few copies of the features.
_Path = str | os.PathLike[str]


class Predictions(NamedTuple):
    """The answer for each image, in order.

    Attributes:
        labels: The most probable class.
        probabilities: `[images, classes]`.
        classes: The names of the columns of `probabilities`.
        paths: The file, or None for an image that was given in memory.
        cluster: The initialization that the support set was routed to; None without TSA, or
            if a frozen network answered in its place.
        skipped: By name, why each image that `skip_unreadable` left out could not be read.
    """

    labels: list[str]
    probabilities: np.ndarray
    classes: tuple[str, ...]
    paths: list[pathlib.Path | None]
    cluster: int | None
    skipped: Mapping[str, str] = {}

    def top(self, k: int = 3) -> list[list[tuple[str, float]]]:
        """Each image's `k` likeliest classes and their probabilities, the likeliest first."""
        order = np.argsort(-self.probabilities, axis=1, kind="stable")[:, : max(k, 0)]
        rows = zip(order, self.probabilities, strict=True)
        return [[(self.classes[i], float(row[i])) for i in best] for best, row in rows]


class Predictor:
    """A trained model. Make one with `load`.

    Attributes:
        learner: The pure functions, for use on arrays: `adapt`, then `predict`.
        params: The trained parameters.
        bn_mode: The batch-norm mode that `learner` and `predict` use.
    """

    def __init__(self, trained: Trained, bn_mode: str | None) -> None:
        config = trained.plan.config
        inductive = "stored" if config.stores_statistics else "support"
        if bn_mode or trained.plan.bn_mode == "transductive":
            trained = trained.changed({"bn_mode": bn_mode or inductive})
        self._trained, self._config, self.params = trained, trained.plan.config, trained.params
        self.bn_mode, self.learner = trained.plan.bn_mode, trained.plan.learner_for(self.params)
        self._labellers: dict[int, Labeller] = {}

    def predict(
        self,
        support: _Path | Mapping[str, Iterable[Any]],
        images: Any,
        *,
        skip_unreadable: bool = False,
        block_size: int | None = None,
        class_depth: int | None = None,
        bit_depth: int | None = None,
    ) -> Predictions:
        """Adapts to the named classes in `support`, then labels `images`.

        If classes have several examples, the probabilities are calibrated by holding some out.

        Args:
            support: A folder with one subfolder of examples for each class, or a dict from class
                name to examples. Classes may have different numbers of examples.
            images: Image files, folders of them, PIL images or arrays; one, or a list.
            skip_unreadable: Label the rest if some of `images` cannot be read.
            block_size: The most images in the network at once; by default it suits the model.
                A larger support goes through the network a block at a time.
            class_depth: How many levels of the support's folders name a class.
            bit_depth: The bits that 16-bit and 32-bit images use. By default as in training, or
                else as the support needs.
        """
        if not issubclass(self._trained.kind, Images):
            raise UserError(
                f"This model was trained on {self._trained.plan.problem.title} tasks that are not "
                "image files, so it cannot label images. Train with --dataset=YOUR_FOLDER, or "
                "call tsa_jax.load(...).forecast or .learner on arrays."
            )
        if block_size is not None and block_size < 1:
            raise UserError(f"--block_size must be 1 or more, not {block_size}.")
        check_bit_depth(bit_depth)
        size, items = self._config.image_size, queries.list_queries(images)
        usual = blocks.block_size(size, self._config.filters, self._config.frozen_blocks)
        block = block_size or (_FEATURE_BLOCK if self._trained.plan.network.pretrained else usual)
        known = self._read_support(support, class_depth, bit_depth or self._trained_bits())
        self._trained.changed({"ways": len(known.classes), "min_ways": 0})  # It may refuse them.
        asked = queries.decode_queries(items, size, known.bit_depth, skip_unreadable)
        if block not in self._labellers:
            self._labellers[block] = Labeller(self._trained, block, self._read)
        logits, scale, cluster = self._labellers[block](known, asked.pixels)
        if not np.isfinite(logits).all():
            raise UserError("Adaptation diverged on this support set. Try other examples.")
        weights = np.exp(scale * (logits - logits.max(1, keepdims=True)))
        labels = [known.classes[i] for i in logits.argmax(1)]
        probabilities = weights / weights.sum(1, keepdims=True)
        return Predictions(
            labels, probabilities, known.classes, asked.paths, cluster, asked.skipped
        )

    def forecast(
        self, known_inputs: Any, known_targets: Any, inputs: Any, *, level: float = 0.9
    ) -> Forecast:
        """Regression on arrays: adapts to the known rows of one task, then answers `inputs`.

        Args:
            level: The probability of the intervals, if the method gives them.
        """
        known, key = (known_inputs, known_targets), jax.random.key(self._config.seed)
        plan = self._trained.plan
        # The user's own method may read the known rows as a sequence.
        own = "method" in plan.code
        return forecast(
            self.learner, self.params, plan.problem, key, known, inputs, level, keep_order=own
        )

    @functools.cached_property
    def _read(self) -> Callable[[np.ndarray], PyTree]:
        assert issubclass(self._trained.kind, Images)
        return self._trained.kind.reader(self._config, self._trained.notes)

    def _trained_bits(self) -> int | None:
        """The scale of the wide integers that the model was trained on, if they had one."""
        depths = {record.get("bit_depth") for record in self._trained.records} - {None}
        return depths.pop() if len(depths) == 1 else None

    def _read_support(self, support: Any, depth: int | None, bits: int | None) -> Support:
        if not isinstance(support, Mapping):
            with support_examples(support, depth) as examples:
                return decode_support(examples, self._config.image_size, bits)
        return decode_support(queries.named_examples(support), self._config.image_size, bits)


def _has_bn_mode(trained: Trained) -> bool:
    """Whether a batch-norm mode can make a difference. In the user's own code, it may."""
    plan = trained.plan
    if "method" in plan.code:
        return True
    normalizes = plan.images or "network" in plan.code or plan.config.head == "prototype"
    return normalizes and "bn_mode" in plan.arguments


def load(
    path: _Path,
    *,
    bn_mode: str | None = None,
    network: Any = None,
    method: Any = None,
    dataset: Any = None,
) -> Any:
    """Opens a run directory, or a file written by `save` or `tsa-jax export`.

    It gives a `Predictor`; for a model of a table, a `TablePredictor`.

    Args:
        bn_mode: By default the run's own mode, unless that is transductive: then an inductive
            one, so that images cannot affect each other's answers.
        network, method, dataset: Your own code, if the model needs it, as `run` takes it. A
            stored model never imports code by itself.
    """
    code = {"network": network, "method": method, "dataset": dataset}
    trained = open_trained(path, code)
    if bn_mode and not _has_bn_mode(trained):
        raise UserError(
            "--bn_mode is for a model with batch norm or a prototype head, and changes nothing in "
            "this one. Leave it out."
        )
    if own := PROTOCOLS.get(trained.kind.name):
        return own.predictor(trained.changed({"bn_mode": bn_mode}) if bn_mode else trained)
    return Predictor(trained, bn_mode)
