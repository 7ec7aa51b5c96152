"""BERT (Devlin et al., 2019) as a sentence encoder, from checkpoints in transformers' layout."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.linalg import unit_length
from tsa_jax.core.types import PyTree

# The values of `hidden_act` in transformers' configs.
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2,
    "gelu_new": partial(nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(nn.gelu, approximate=True),
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
}
# The heads for pretraining and for tasks, and buffers that hold only a range or zeros.
_UNUSED = re.compile(
    r"(bert\.)?(pooler\.|embeddings\.(position|token_type)_ids$)|(cls|classifier|qa_outputs)\."
)


class Block(nn.Module):
    """Attention, then an MLP, each followed by a layer norm."""

    heads: int
    hidden: int
    activation: str
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        """`x` has a row for each token, and `real`, `[texts, length]`, marks all but padding."""
        width = x.shape[-1]

        def norm(name: str, x: jax.Array) -> jax.Array:
            return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)(x)

        q, k, v = (
            nn.Dense(width, name=name)(x).reshape(*real.shape, self.heads, -1).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        logits = jnp.einsum("nhqd,nhkd->nhqk", q * q.shape[-1] ** -0.5, k)
        # The penalty is finite, so that a text with no real tokens does not give NaN.
        attended = nn.softmax(logits + jnp.where(real, 0, -1e30)[:, None, None]) @ v
        x = norm("norm1", x + nn.Dense(width, name="out")(attended.swapaxes(1, 2).reshape(x.shape)))
        hidden = _ACTIVATIONS[self.activation](nn.Dense(self.hidden, name="fc1")(x))
        return norm("norm2", x + nn.Dense(width, name="fc2")(hidden))


class Bert(nn.Module):
    """Maps tokenized texts to features of unit length. It has no dropout.

    The input is a dict of `[texts, length]` arrays: `input_ids`, `attention_mask` and, for pairs of
    sentences, `token_type_ids`.

    Attributes:
        pooling: `mean` averages the real tokens, and `cls` takes the first token.
    """

    vocabulary: int
    max_length: int
    token_types: int
    width: int
    depth: int
    heads: int
    hidden: int
    activation: str
    epsilon: float
    pooling: str = "mean"

    @nn.compact
    def __call__(self, inputs: Mapping[str, jax.Array]) -> jax.Array:
        self._check(inputs)
        real = jnp.asarray(inputs["attention_mask"]) != 0

        def embed(name: str, count: int, indices: Any) -> jax.Array:
            return nn.Embed(count, self.width, name=name)(jnp.where(real, indices, 0))

        x = embed("words", self.vocabulary, inputs["input_ids"])
        x += embed("token_types", self.token_types, inputs.get("token_type_ids", 0))
        x += embed("positions", self.max_length, jnp.arange(real.shape[1]))
        x = nn.LayerNorm(self.epsilon, use_fast_variance=False, name="norm")(x)
        x = x.reshape(-1, self.width)
        for i in range(self.depth):
            block = Block(self.heads, self.hidden, self.activation, self.epsilon, name=f"block_{i}")
            x = block(x, real)
        x = x.reshape(*real.shape, self.width)
        return unit_length(x[:, 0] if self.pooling == "cls" else x.sum(1, where=real[..., None]))

    @nn.nowrap
    def _check(self, inputs: Any) -> None:
        if not isinstance(inputs, Mapping) or not {"input_ids", "attention_mask"} <= set(inputs):
            raise UserError(
                'A text encoder takes a dict with "input_ids" and "attention_mask". Make them with '
                "the checkpoint's tokenizer."
            )
        ids, mask = np.shape(inputs["input_ids"]), np.shape(inputs["attention_mask"])
        if len(ids) != 2 or ids != mask:
            raise UserError(
                f"input_ids and attention_mask must both be [texts, length], not {ids} and {mask}."
            )
        if ids[1] > self.max_length:
            raise UserError(
                f"This encoder reads at most {self.max_length} tokens, not {ids[1]}. Make the "
                "tokenizer truncate the texts."
            )


def read(config: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> tuple[Bert, PyTree]:
    """The network that a `config.json` describes, and its weights.

    Args:
        tensors: The checkpoint's. Those that are used, or that features never need, are removed.
    """
    if config.get("is_decoder") or config.get("add_cross_attention"):
        raise UserError("Only BERT encoders are supported, and this config describes a decoder.")
    if (positions := config.get("position_embedding_type", "absolute")) != "absolute":
        raise UserError(f"Only BERTs with absolute positions are supported, not {positions!r}.")
    if (activation := config.get("hidden_act", "gelu")) not in _ACTIVATIONS:
        raise UserError(
            f"A BERT's hidden_act must be one of {', '.join(_ACTIVATIONS)}, not {activation!r}."
        )
    module = Bert(
        vocabulary=config["vocab_size"],
        max_length=config["max_position_embeddings"],
        token_types=config.get("type_vocab_size", 2),
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        hidden=config["intermediate_size"],
        activation=activation,
        epsilon=config.get("layer_norm_eps", 1e-12),
    )
    for unused in list(filter(_UNUSED.match, tensors)):
        del tensors[unused]
    prefix = "bert." if "bert.embeddings.word_embeddings.weight" in tensors else ""

    def take(name: str) -> np.ndarray:
        return tensors.pop(prefix + name)

    def table(name: str) -> PyTree:
        return {"embedding": take(f"embeddings.{name}_embeddings.weight")}

    def norm(at: str) -> PyTree:
        from_tensorflow = f"{prefix}{at}.LayerNorm.gamma" in tensors
        scale, bias = ("gamma", "beta") if from_tensorflow else ("weight", "bias")
        return {"scale": take(f"{at}.LayerNorm.{scale}"), "bias": take(f"{at}.LayerNorm.{bias}")}

    def dense(name: str) -> PyTree:
        return {"kernel": take(f"{name}.weight").T, "bias": take(f"{name}.bias")}

    def block(at: str) -> PyTree:
        return {
            **{name: dense(f"{at}.attention.self.{name}") for name in ("query", "key", "value")},
            "out": dense(f"{at}.attention.output.dense"),
            "norm1": norm(f"{at}.attention.output"),
            "fc1": dense(f"{at}.intermediate.dense"),
            "fc2": dense(f"{at}.output.dense"),
            "norm2": norm(f"{at}.output"),
        }

    return module, {
        "words": table("word"),
        "positions": table("position"),
        "token_types": table("token_type"),
        "norm": norm("embeddings"),
        **{f"block_{i}": block(f"encoder.layer.{i}") for i in range(module.depth)},
    }
