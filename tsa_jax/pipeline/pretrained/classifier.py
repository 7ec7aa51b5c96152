"""Labelling images from a few examples with a pretrained network, and no training."""

import contextlib
import itertools
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from tsa_jax.core import progress
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice
from tsa_jax.core.types import Batch
from tsa_jax.data.images import copies, queries
from tsa_jax.data.images.bit_depth import bits_for, check_bit_depth
from tsa_jax.data.images.examples import Example
from tsa_jax.data.images.photos import Photos
from tsa_jax.data.images.splits import UNSPLIT
from tsa_jax.data.readers.support import support_examples
from tsa_jax.kinds.images.labelling import Predictions
from tsa_jax.learners import frozen_head
from tsa_jax.learners.leave_one_out import leave_one_out
from tsa_jax.models.pretrained.embedding import Embedder
from tsa_jax.models.pretrained.loading import DEFAULT, IMAGE_SIZE, open_pretrained
from tsa_jax.training.inference import answer_adapted

NONE_OF_THESE = "none of these"
MAX_PAIRS = 30_000_000  # Examples times classes: the head holds a few arrays of that size.
_BLOCK = 64
_LEARNER = frozen_head.frozen_head()
_QUIET = 100  # So few images are read too quickly to need a progress bar.
_Path = str | os.PathLike[str]
T = TypeVar("T")


class Classifier:
    """Tells apart the classes of `support`, by a frozen network's features.

    Args:
        support: A folder or an archive with one subfolder of examples for each class, or a dict
            from class name to examples. Two classes with one example each are enough.
        network: `dinov2_small`, `resnet18`, or a folder with a checkpoint of either family.
        image_size: Images keep their proportions, and get about the area of a square of this side.
        class_depth: How many levels of the support's folders name a class.
        bit_depth: The bits that 16-bit and 32-bit images use. By default, as the support needs.

    Attributes:
        classes: Their names.
        leave_one_out: An estimate of the accuracy, and the examples that look mislabelled.
    """

    def __init__(
        self,
        support: _Path | Mapping[str, Iterable[Any]],
        *,
        network: _Path = DEFAULT,
        image_size: int = IMAGE_SIZE,
        class_depth: int | None = None,
        bit_depth: int | None = None,
    ) -> None:
        check_bit_depth(bit_depth)
        with _listed(support, class_depth) as examples:
            self.classes = tuple(dict.fromkeys(example.label for example in examples))
            if len(examples) * len(self.classes) > MAX_PAIRS:
                raise UserError(
                    f"{len(examples):,} examples times {len(self.classes):,} classes is over the "
                    f"limit of {MAX_PAIRS:,}. Give fewer examples of each class."
                )
            loaded = open_pretrained(network)
            self._module, self._size = loaded.module, loaded.side(image_size)
            self._bits = bit_depth
            photos = self._read_support(examples)
        last = partial(self._module.apply, after=[self._module.depth], method="layers")
        self._embed = Embedder(lambda weights, images: last(weights, images)[0], loaded.weights)

        # Drop duplicates: they inflate leave-one-out accuracy.
        keys = list(zip((x.label for x in photos.examples), photos.hashes, strict=True))
        first = {key: i for i, key in reversed(list(enumerate(keys)))}
        kept = [first[key] for key in sorted(first)]  # By content, so that sums round alike.
        number = {name: i for i, name in enumerate(self.classes)}
        labels = np.array([number[keys[i][0]] for i in kept])
        summaries = np.stack(list(self._summaries(photos, "Examples")))[kept]
        self._head, held_out = _fit(Batch(summaries, np.eye(len(number), dtype="f4")[labels]))
        names = [photos.examples[i].name for i in kept]
        self.leave_one_out = leave_one_out(_finite(held_out), labels, self.classes, names)

    def predict(
        self, images: Any, *, none_of_these: bool = False, skip_unreadable: bool = False
    ) -> Predictions:
        """Labels image files, folders of them, PIL images or arrays; one, or a list.

        Args:
            none_of_these: Add a last class of that name, for images of something else.
            skip_unreadable: Label the rest if some images cannot be read.
        """
        if none_of_these and NONE_OF_THESE in self.classes:
            raise UserError(f"The support has a class named {NONE_OF_THESE!r} already. Rename it.")
        if not (items := queries.list_queries(images)):
            raise UserError("There are no images to label.")
        photos = self._read(list(queries.as_examples(items)), self._bits)
        skip = skip_unreadable and len(photos) > 0
        queries.tell_unreadable(list(photos.skipped.values()), len(items), skip)
        for message in photos.tally.notices(self._bits):
            notice(message)
        rows, summaries = [], self._summaries(photos, "Labelling")
        while block := list(itertools.islice(summaries, _BLOCK)):
            padded = np.stack(block + block[:1] * (_BLOCK - len(block)))
            rows.append(_finite(_answer(self._head, padded, none_of_these))[: len(block)])
        probabilities, classes = (
            np.concatenate(rows),
            self.classes + (NONE_OF_THESE,) * none_of_these,
        )
        paths = [x.image if isinstance(x.image, pathlib.Path) else None for x in photos.examples]
        labels = [classes[i] for i in probabilities.argmax(1)]
        return Predictions(labels, probabilities, classes, paths, None, photos.skipped)

    def _read(self, examples: Sequence[Example], bits: int | None) -> Photos:
        label = "Reading" if len(examples) > _QUIET else None
        return Photos(_shown(examples, label, len(examples)), self._size, self._module.stride, bits)

    def _read_support(self, examples: Sequence[Example]) -> Photos:
        photos = self._read(examples, self._bits)
        if photos.skipped:
            causes = "\n  ".join(["", *photos.skipped.values()])
            raise UserError(f"Cannot read {len(photos.skipped):,} of the examples.{causes}")
        if photos.tally.peaks and not self._bits:  # One scale, for them and for every query.
            self._bits = bits_for(max(photos.tally.peaks))
            photos = self._read(examples, self._bits)
        hashes: dict[str, list[int]] = {name: [] for name in self.classes}
        for example, value in zip(examples, photos.hashes, strict=True):
            hashes[example.label].append(value)
        arrays = {name: np.array(values, np.uint64) for name, values in hashes.items()}
        repeated = copies.notices("The support", arrays, dict.fromkeys(arrays, UNSPLIT))
        for message in (*photos.tally.notices(self._bits), *repeated):
            notice(message)
        return photos

    def _summaries(self, photos: Photos, label: str) -> Iterator[np.ndarray]:
        packed = (self._module.pack(pixels, self._size) for pixels in photos)
        return _shown(self._embed(packed), label, len(photos))


@jax.jit
def _fit(support: Batch) -> tuple[frozen_head.Head, jax.Array]:
    head = _LEARNER.adapt({}, jax.random.key(0), support)
    return head, jax.nn.softmax(head.held_out)


@partial(jax.jit, static_argnums=2)
def _answer(head: frozen_head.Head, summaries: np.ndarray, none_of_these: bool) -> jax.Array:
    probabilities = jax.nn.softmax(answer_adapted(_LEARNER, {}, head, summaries).outputs)
    if not none_of_these:
        return probabilities
    none = frozen_head.outsider(head, summaries)[:, None]
    return jax.numpy.concatenate([(1 - none) * probabilities, none], 1)


def _finite(probabilities: jax.Array) -> np.ndarray:
    if not np.isfinite(found := np.asarray(probabilities)).all():
        raise UserError("The network's features are not finite. Copy its weights again.")
    return found


@contextlib.contextmanager
def _listed(support: Any, depth: int | None) -> Iterator[list[Example]]:
    if isinstance(support, Mapping):
        yield queries.named_examples(support)
    else:
        with support_examples(support, depth) as examples:
            yield examples


def _shown(items: Iterable[T], label: str | None, total: int) -> Iterator[T]:
    with progress.bar(label, total, "image") as bar:
        for item in items:
            bar.update()
            yield item
