"""A classifier on a pretrained network whose last blocks have low-rank adapters (LoRA).

`with_lora` adds it to a learner that reads the frozen features. The two see an image differently,
so a weighted mean of their logits is usually better than either.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tsa_jax.core.linalg import unit_length
from tsa_jax.core.losses import cross_entropy, mask_logits, outputs_on
from tsa_jax.core.padding import fill
from tsa_jax.core.post_update import WithPostUpdate, apply_post_update
from tsa_jax.core.types import Adapted, Array, Batch, Learner, Metrics, Padded, PyTree, Task
from tsa_jax.learners import frozen_head
from tsa_jax.models.model import Model
from tsa_jax.models.pretrained.features import TOKENS, Features

TUNED = "tuned"
"""The name of the adapted blocks' output. Inputs may have it in place of their `TOKENS`."""

_SHARPNESS = 10.0  # What cosines are multiplied by, in training and in answers.
_BATCH = 16  # The images in the adapted blocks at once, when there is no gradient to take.


class LoraParams(NamedTuple):
    """The parameters of `with_lora`. Model files store these field names.

    Attributes:
        base: The wrapped learner's parameters.
        lora: The adapters inside the last blocks.
        whitening: The parameters of the whitening of those blocks' output.
        share: The weight of the LoRA classifier's logits, from 0 to 1.
    """

    base: PyTree
    lora: PyTree
    whitening: PyTree
    share: Array


def prototype_loss(features: jax.Array, targets: Array) -> jax.Array:
    """The cross-entropy of classifying each example by the class means of all the others.

    This is the loss of Prototypical Networks with cosines, in which every example is both support
    and query. Features are centred on their mean, so that what all images share does not hide their
    differences. `targets` are one-hot, and each class needs two examples or more.
    """
    rows = unit_length(features)
    rows = unit_length(rows - rows.mean(0))
    sums = targets.T @ rows
    own = jnp.sum(rows * unit_length(targets @ sums - rows), 1, keepdims=True)
    cosines = jnp.where(targets > 0, own, rows @ unit_length(sums).T)
    return cross_entropy(_SHARPNESS * cosines, targets)


def with_lora(learner: Learner, blocks: Model, whiten: Model) -> Learner:
    """Mixes `learner`'s logits with those of a nearest-centroid head on the adapted blocks.

    The loss is `learner`'s alone: the adapters are trained afterwards, by `prototype_loss`, and
    `share` is 0 until then.

    Args:
        blocks: From the tokens that enter the adapted blocks to a feature vector.
        whiten: From `{TUNED: [images, 1, width]}` to whitened vectors.
    """

    def frozen(batch: Batch) -> Batch:
        return batch._replace(inputs=frozen_features(batch.inputs))

    def tuned(params: LoraParams, inputs: Features) -> jax.Array:
        if TUNED in inputs:
            found = inputs[TUNED]
        else:
            found = jax.lax.map(
                lambda tokens: blocks.apply(params.lora, tokens[None])[0][0],
                inputs[TOKENS],
                batch_size=_BATCH,
            )
        return whiten.apply(params.whitening, {TUNED: found[:, None]})[0][:, None]

    def init(key: jax.Array, support: Batch) -> LoraParams:
        lora_key, whitening_key = jax.random.split(jax.random.fold_in(key, 1))
        tokens = support.inputs[TOKENS][:1]
        lora = blocks.init(lora_key, tokens)
        whitening = whiten.init(whitening_key, {TUNED: blocks.apply(lora, tokens)[0][:, None]})
        return LoraParams(learner.init(key, frozen(support)), lora, whitening, jnp.float32(0))

    def adapt(params: LoraParams, key: jax.Array, support: Batch) -> Adapted:
        theirs = learner.adapt(params.base, key, frozen(support))
        features = tuned(params, fill(support.inputs, support.mask))
        head = frozen_head.fit(support._replace(inputs=features))
        moved = theirs.params if isinstance(theirs, Adapted) else params.base
        return Adapted(params._replace(base=moved), (theirs, head))

    def loss(params: LoraParams, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        return learner.loss(params.base, key, Task(*map(frozen, task)))

    def post_update(before: LoraParams, after: LoraParams, metrics: Metrics) -> LoraParams:
        return after._replace(base=apply_post_update(learner, before.base, after.base, metrics))

    def predict(adapted: Adapted, inputs: Features, *, mask: Array = None) -> jax.Array:
        params, (theirs, head) = adapted
        logits = outputs_on(learner, theirs, Padded(frozen_features(inputs), None, mask))
        cosines = frozen_head.compare(head, tuned(params, fill(inputs, mask))).cosines
        mixed = (1 - params.share) * logits + params.share * _SHARPNESS * cosines
        return mask_logits(mixed, head.statistics.counts > 0)

    return Learner(init, adapt, WithPostUpdate(loss, post_update), predict)


def frozen_features(inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs that do not go through the adapted blocks."""
    return {name: x for name, x in inputs.items() if name not in (TOKENS, TUNED)}
