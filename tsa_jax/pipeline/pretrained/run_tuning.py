"""What `predict` adds to a run over a pretrained network: cached features, and `tuning`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from tsa_jax.core.notices import notice
from tsa_jax.core.types import Batch, PyTree
from tsa_jax.data.images.feature_episodes import Rows
from tsa_jax.data.images.photos import pixel_hash
from tsa_jax.learners import frozen_head
from tsa_jax.models.pretrained.feature_cache import cached_photos
from tsa_jax.models.pretrained.features import TOKENS, Extractor, after
from tsa_jax.models.pretrained.last_blocks import BLOCKS, last_blocks_of
from tsa_jax.pipeline.pretrained import tuning
from tsa_jax.pipeline.pretrained.opening import open_network
from tsa_jax.training.inference import Answer

if TYPE_CHECKING:
    from tsa_jax.pipeline.predictor import Predictor


class RunTuner:
    """The `labelling.Tuner` of a trained model. `adapt` is as in `tuning.tune`."""

    def __init__(self, model: "Predictor", adapt: bool | None) -> None:
        network, self._adapt = open_network(model.config), adapt
        self._has_lora, self._last = model.config.adapted_blocks > 0, after(network.module.depth)
        count = model.config.adapted_blocks or min(BLOCKS, network.module.depth)
        self._extractor = Extractor(network, model.notes["side"], count)
        self._blocks, self._names = (
            last_blocks_of(network, count),
            {*model.notes["features"], TOKENS},
        )

    def encode(self, pixels: np.ndarray) -> Rows:
        """The model's inputs for uint8 images, with the tokens that gradient steps need."""
        hashes = [pixel_hash(image) for image in pixels]
        records = np.stack(list(cached_photos(self._extractor, pixels, hashes)))
        return {name: np.ascontiguousarray(records[name]) for name in self._names}

    def fit(
        self, support: Batch, found: Answer, held_out: tuple[np.ndarray, np.ndarray] | None
    ) -> Callable[[np.ndarray, PyTree], np.ndarray] | None:
        inputs, labels = support.inputs, support.targets.argmax(1)
        if not tuning.has_room(len(labels), self._adapt):
            return None
        if held_out is None:  # The frozen network answers, from its last layer alone.
            layers = {name: x for name, x in inputs.items() if name not in (self._last, TOKENS)}
            base, start = tuning.held_out_of(jax.jit(frozen_head.fit)(support)), None
        else:  # The cluster's adapter has weighted the layers already.
            layers, base = {}, tuning.HeldOut(*held_out)
            start = jax.device_get(found.adapted.params.learned.lora) if self._has_lora else None
        classes = support.targets.shape[1]
        examples = tuning.Examples(labels, classes, layers, lambda: inputs[TOKENS], self._blocks)
        tuned, _ = tuning.tune(examples, base, self._adapt, start)
        if tuned.report:
            notice(tuned.report)
        if not tuned.weights:
            return None
        heads = tuning.TunedHeads(tuned, examples)
        return lambda logits, queries: heads.logits(logits, queries, queries[TOKENS])
