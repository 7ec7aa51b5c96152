"""Recurrent networks that read a support set as a sequence, `[examples, features]`.

Each takes a `mask` of the real examples, and steps over the others.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from tsa_jax.core import varying
from tsa_jax.core.losses import mask_logits
from tsa_jax.core.padding import mean_of_rows
from tsa_jax.core.types import Array

_GLOROT = nn.initializers.glorot_uniform()


class BidirectionalLSTM(nn.Module):
    """Returns the forward and the backward outputs, each `[examples, width]` in input order."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: Array = None) -> tuple[jax.Array, jax.Array]:
        blank = (jnp.zeros(self.width, x.dtype),) * 2
        forward, backward = (_lstm(self.width, name) for name in ("forward", "backward"))
        return _read(forward, blank, x, mask)[1], _read_back(backward, blank, x, mask)


class FullContext(nn.Module):
    """Matching Net's full context embeddings. `width` is that of the plain embeddings."""

    width: int
    reads: int = 3

    def setup(self) -> None:
        self.encoder = BidirectionalLSTM(self.width)
        self.reader = _lstm(self.width)

    def __call__(self, queries: jax.Array, support: jax.Array) -> jax.Array:
        return self.queries(queries, self.support(support))

    def support(self, embedded: jax.Array, mask: Array = None) -> jax.Array:
        """Each support example in the context of the others."""
        forward, backward = self.encoder(embedded, mask)
        return embedded + forward + backward

    def queries(self, embedded: jax.Array, memory: jax.Array, mask: Array = None) -> jax.Array:
        """Each query after attending `reads` times to what `support` returned."""
        cell = hidden = jnp.zeros_like(embedded)
        for _ in range(self.reads):
            # The hidden state starts at zero, so the first read is the plain mean.
            read = jax.nn.softmax(mask_logits(hidden @ memory.T, mask)) @ memory
            (cell, _), output = self.reader((cell, hidden), jnp.concatenate([embedded, read], -1))
            hidden = embedded + output
        return hidden


class RecurrentAutoencoder(nn.Module):
    """HSML's GRU autoencoder. Returns a code of size `width`, and the reconstructed input."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: Array = None) -> tuple[jax.Array, jax.Array]:
        encoder = _gru(self.width, "encoder")
        state, outputs = _read(encoder, jnp.zeros(self.width, x.dtype), x, mask)
        rebuilt = _read_back(_Decoder(name="decoder"), (state, jnp.zeros_like(x[0])), x, mask)
        return mean_of_rows(outputs, mask), rebuilt


class _Decoder(nn.Module):
    """A GRU fed its own last read-out. The sequence it is run over gives only the length."""

    @nn.compact
    def __call__(self, carry: Any, _: jax.Array) -> tuple[Any, jax.Array]:
        state, last = carry
        state, output = _gru(len(state), "cell")(state, last)
        last = nn.Dense(len(last), name="readout")(output)
        return (state, last), last


def _lstm(width: int, name: str | None = None) -> nn.Module:
    return nn.OptimizedLSTMCell(width, recurrent_kernel_init=_GLOROT, name=name)


def _gru(width: int, name: str) -> nn.Module:
    return nn.GRUCell(width, recurrent_kernel_init=_GLOROT, name=name)


def _read(cell: nn.Module, carry: Any, sequence: jax.Array, mask: Array) -> tuple[Any, jax.Array]:
    """Scans `cell` over a sequence. Returns the last carry, and the outputs.

    A padded example leaves the carry unchanged, and repeats the output before it.
    """

    def step(cell: nn.Module, carry: Any, example: Any) -> Any:
        x, real = example
        after, output = cell(carry, x)
        if real is None:
            return after, output
        after = jax.tree.map(lambda new, old: jnp.where(real, new, old), after, carry)
        return after, jax.tree.leaves(after)[-1]  # Every cell here carries its output last.

    scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
    start = varying.like(carry, (carry, sequence, mask, cell.variables))
    return scan(cell, start, (sequence, mask))


def _read_back(cell: nn.Module, carry: Any, sequence: jax.Array, mask: Array) -> jax.Array:
    """The outputs, in input order, of reading from the last example to the first."""
    return _read(cell, carry, sequence[::-1], None if mask is None else mask[::-1])[1][::-1]
