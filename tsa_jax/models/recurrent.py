"""Recurrent networks that read a support set as a sequence, `[examples, features]`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

_GLOROT = nn.initializers.glorot_uniform()


class BidirectionalLSTM(nn.Module):
    """Returns the forward and the backward outputs, each `[examples, width]` in input order."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        blank = (jnp.zeros(self.width, x.dtype),) * 2
        forward, backward = (_lstm(self.width, name) for name in ("forward", "backward"))
        return _read(forward, blank, x)[1], _read(backward, blank, x[::-1])[1][::-1]


class FullContext(nn.Module):
    """Matching Net's full context embeddings. `width` is that of the plain embeddings."""

    width: int
    reads: int = 3

    def setup(self) -> None:
        self.encoder = BidirectionalLSTM(self.width)
        self.reader = _lstm(self.width)

    def __call__(self, queries: jax.Array, support: jax.Array) -> jax.Array:
        return self.queries(queries, self.support(support))

    def support(self, embedded: jax.Array) -> jax.Array:
        """Each support example in the context of the others."""
        forward, backward = self.encoder(embedded)
        return embedded + forward + backward

    def queries(self, embedded: jax.Array, memory: jax.Array) -> jax.Array:
        """Each query after attending `reads` times to what `support` returned."""
        cell = hidden = jnp.zeros_like(embedded)
        for _ in range(self.reads):
            read = jax.nn.softmax(hidden @ memory.T) @ memory  # The plain mean, at first.
            (cell, _), output = self.reader((cell, hidden), jnp.concatenate([embedded, read], -1))
            hidden = embedded + output
        return hidden


class RecurrentAutoencoder(nn.Module):
    """HSML's GRU autoencoder: returns a code of size `width`, and its rebuilding of the input."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        encoder = _gru(self.width, "encoder")
        state, outputs = _read(encoder, jnp.zeros(self.width, x.dtype), x)
        _, rebuilt = _read(_Decoder(name="decoder"), (state, jnp.zeros_like(x[0])), x)
        return outputs.mean(0), rebuilt[::-1]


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


def _read(cell: nn.Module, carry: Any, sequence: jax.Array) -> tuple[Any, jax.Array]:
    def step(cell: nn.Module, carry: Any, x: jax.Array) -> Any:
        return cell(carry, x)

    scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
    return scan(cell, carry, sequence)
