"""The LoRA step that every contender takes. This module loads neither JAX nor PyTorch."""

import dataclasses
from typing import Any

import numpy as np

from experiments.benchmarks.peers.problem import WAYS, Episodes, Weights

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
DEPTH, WIDTH, HIDDEN, VOCABULARY = 6, 384, 1536, 30522
TARGETS = ("query", "value")  # PEFT's default for BERT.
RANK = 8  # PEFT's default.
HEAD = np.random.default_rng(0).normal(size=(WIDTH, WAYS)).astype(np.float32)  # It is frozen.


@dataclasses.dataclass(frozen=True)
class Lora:
    """Second-order MAML on adapters in every block of MiniLM, on one-shot tasks.

    It is also a `TaskSource`, of random tokens: no contender's time depends on the words.
    """

    length: int = 16
    queries: int = 3
    tasks: int = 4
    inner_steps: int = 3
    domains = ("tokens",)

    def small(self) -> "Lora":
        """The same network on episodes that are quick to check."""
        return dataclasses.replace(self, length=6, queries=1, tasks=2, inner_steps=2)

    def weights(self, dtype: type) -> Weights:
        """The common starting point. `b` is not zero, so that every factor has a gradient."""
        rng = np.random.default_rng(0)
        return {
            f"{block} {target} {factor}": rng.normal(0, 0.02, shape).astype(dtype)
            for block in range(DEPTH)
            for target in TARGETS
            for factor, shape in (("a", (WIDTH, RANK)), ("b", (RANK, WIDTH)))
        }

    def draw(self, indices: np.ndarray, dtype: type) -> Episodes:
        """Tasks whose texts are `[tasks, n, length]` tokens, with 0 for padding."""
        shape = WAYS * (1 + self.queries), self.length

        def texts(rng: np.random.Generator) -> np.ndarray:
            lengths = rng.integers(self.length // 2, self.length + 1, (shape[0], 1))
            return rng.integers(1, VOCABULARY, shape) * (np.arange(self.length) < lengths)

        tokens = np.array([texts(np.random.default_rng(index)) for index in indices], np.int32)
        labels: np.ndarray = np.tile(np.eye(WAYS, dtype=dtype), (len(indices), 1 + self.queries, 1))
        return Episodes(tokens[:, :WAYS], labels[:, :WAYS], tokens[:, WAYS:], labels[:, WAYS:])

    def sample(self, split: str, indices: np.ndarray) -> Any:
        """The same tasks, for the library's trainer."""
        from tsa_jax import Batch, Task

        episodes = self.draw(indices, np.float32)
        return Task(Batch(*episodes[:2]), Batch(*episodes[2:]))

    def episodes(self, steps: int, dtype: type) -> list[Episodes]:
        """The meta-batches that the library's trainer draws in its first steps."""
        return [self.draw(row, dtype) for row in np.arange(steps * self.tasks).reshape(steps, -1)]

    def flops(self) -> int:
        """The multiplications and additions in one step's products with the frozen kernels."""
        forward = 2 * DEPTH * WIDTH * (4 * WIDTH + 2 * HIDDEN) * self.length
        # A frozen kernel needs no gradient, so a query takes two products and an inner step four.
        return self.tasks * WAYS * forward * (2 * self.queries + 4 * self.inner_steps)
