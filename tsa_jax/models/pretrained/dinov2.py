"""DINOv2 (Oquab et al., 2023), a vision transformer, from checkpoints in transformers' layout."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Array, PyTree
from tsa_jax.models.pretrained.backbone import MAP_SIDE, Backbone, cell_means


class Patches(NamedTuple):
    """Images of different shapes in one array, so that one program serves them all.

    Attributes:
        pixels: `[n, slots, patch, patch, 3]`: each image's patches row by row, then padding.
        grid: `[n, 2]`: how many rows and columns of patches each has.
    """

    pixels: jax.Array | np.ndarray
    grid: jax.Array | np.ndarray


class Block(nn.Module):
    """Attention, then an MLP. The checkpoint's layer scales are folded into `out` and `fc2`."""

    heads: int
    hidden: int
    epsilon: float

    @nn.compact
    def __call__(
        self, x: jax.Array, class_only: bool = False, real: jax.Array | None = None
    ) -> jax.Array:
        width = x.shape[-1]

        def norm(name: str, x: jax.Array) -> jax.Array:
            return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)(x)

        def dense(name: str, outputs: int, x: jax.Array) -> jax.Array:
            return nn.Dense(outputs, name=name)(x)

        qkv = dense("qkv", 3 * width, norm("norm1", x))
        q, k, v = qkv.reshape(*x.shape[:2], 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        if class_only:
            x, q = x[:, :1], q[:, :, :1]
        logits = jnp.einsum("nhqd,nhkd->nhqk", q * q.shape[-1] ** -0.5, k)
        if real is not None:
            logits += jnp.where(real, 0, -jnp.inf)[:, None, None]
        # The softmax is normalized after the product with `v`, when there are fewer numbers to
        # divide.
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        attended = weights @ v / weights.sum(-1, keepdims=True)
        x += dense("out", width, attended.swapaxes(1, 2).reshape(x.shape))
        hidden = dense("fc1", self.hidden, norm("norm2", x))
        return x + dense("fc2", width, hidden * (1 + jax.lax.erf(hidden * 0.5**0.5)) / 2)


class Dinov2(Backbone):
    """Blocks act on tokens `[n, 1 + patches, width]`, the class token first.

    A summary has two parts, the class token and the mean of the patches, after the last norm.
    """

    width: int = 384
    count: int = 12
    heads: int = 6
    hidden: int = 1536
    patch: int = 14
    grid: int = 37
    epsilon: float = 1e-6

    @property
    def depth(self) -> int:
        return self.count

    @property
    def stride(self) -> int:
        return self.patch

    def setup(self) -> None:
        noise = nn.initializers.normal(0.02)
        self.class_token = self.param("class_token", noise, (self.width,))
        self.positions = self.param("positions", noise, (self.grid, self.grid, self.width))
        self.patches = nn.Dense(self.width)
        self.block = [Block(self.heads, self.hidden, self.epsilon) for _ in range(self.count)]
        self.norm = nn.LayerNorm(self.epsilon, use_fast_variance=False)

    def stem(self, images: jax.Array) -> jax.Array:
        return self._tokens(_cut(images, self.patch))

    def run(self, x: jax.Array, start: int, stop: int) -> jax.Array:
        for i in range(start, stop):
            x = self.block[i](x)
        return x

    def finish(self, x: jax.Array, start: int) -> jax.Array:
        """The last block computes the class token alone, which takes a third of the time."""
        x = self.block[-1](self.run(x, start, self.count - 1), class_only=True)
        return self.norm(x[:, 0])

    def outputs(self, images: jax.Array | Patches) -> Iterator[tuple[jax.Array, Array]]:
        if not isinstance(images, Patches):
            yield from super().outputs(images)
            return
        x = self._tokens(images)
        for block in self.block:
            x = block(x, real=_real(x, images.grid))
            yield x, images.grid

    def summarize(self, x: jax.Array, grid: Array = None) -> jax.Array:
        x, real = self.norm(x), None if grid is None else _real(x, grid)[:, 1:, None]
        return jnp.stack([x[:, 0], x[:, 1:].mean(1, where=real)], 1)

    def coarse_map(self, x: jax.Array, grid: Array = None, side: int | None = None) -> jax.Array:
        rows = round((x.shape[1] - 1) ** 0.5)
        grid = np.array([[rows, rows]]) if grid is None else grid
        return cell_means(self.norm(x[:, 1:]), grid, side or min(rows, MAP_SIDE))

    @nn.nowrap
    def pack(self, image: np.ndarray, size: int) -> Patches:
        pixels, grid = _cut(image[None], self.patch)
        spare = (size // self.patch) ** 2 - pixels.shape[1]
        return Patches(np.pad(pixels[0], [(0, spare), (0, 0), (0, 0), (0, 0)]), grid[0])

    def _tokens(self, patches: Patches) -> jax.Array:
        n, slots = patches.pixels.shape[:2]
        pixels = self.input_scale.standardize(jnp.asarray(patches.pixels))
        x = self.patches(pixels.reshape(n, slots, -1))
        x += jax.vmap(partial(_resized, jnp.asarray(self.positions), slots))(
            jnp.asarray(patches.grid)
        )
        return jnp.concatenate([jnp.broadcast_to(self.class_token, (n, 1, self.width)), x], 1)


def _real(tokens: jax.Array, grid: Array) -> jax.Array:
    """`[n, tokens]`, false for padding."""
    return jnp.arange(tokens.shape[1]) <= grid.prod(1, keepdims=True)


def _cut(images: jax.Array | np.ndarray, side: int) -> Patches:
    """Images of one shape as patches, with one grid for all."""
    rows, columns = images.shape[1] // side, images.shape[2] // side
    x = images[:, : rows * side, : columns * side].reshape(-1, rows, side, columns, side, 3)
    pixels = x.swapaxes(2, 3).reshape(-1, rows * columns, side, side, 3)
    return Patches(pixels, np.array([[rows, columns]], np.int32))


def _resized(table: jax.Array, slots: int, grid: jax.Array) -> jax.Array:
    """`[slots, width]`: a square table of positions resized to `grid`, and read row by row.

    This is PyTorch's bicubic kernel. JAX's default one gives quite different features, and
    `jax.image.resize` would be compiled again for every grid.
    """
    places = jnp.stack(jnp.divmod(jnp.arange(slots), grid[1]))
    centres = ((places + 0.5) * len(table) / grid[:, None] - 0.5)[..., None]
    taps = jnp.floor(centres) + jnp.arange(-1, 3)
    d = jnp.abs(taps - centres)
    down, across = jnp.where(d < 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    rows, columns = taps.clip(0, len(table) - 1).astype(int)
    return jnp.einsum("ti,tj,tijc->tc", down, across, table[rows[..., None], columns[:, None]])


def read(config: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> tuple[Dinov2, PyTree]:
    """The network that a `config.json` describes, and its weights.

    Args:
        tensors: The checkpoint's. Those that are used, or that features never need, are removed.
    """
    if config.get("use_swiglu_ffn") or config.get("hidden_act", "gelu") != "gelu":
        raise UserError("Only DINOv2 with a GELU MLP is supported: small, base or large.")
    width, patch = config["hidden_size"], config["patch_size"]
    module = Dinov2(
        width=width,
        count=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        hidden=int(width * config["mlp_ratio"]),
        patch=patch,
        grid=config["image_size"] // patch,
        epsilon=config["layer_norm_eps"],
    )
    prefix = "dinov2." if "dinov2.layernorm.weight" in tensors else ""  # A model with a head.
    for unused in (f"{prefix}embeddings.mask_token", "classifier.weight", "classifier.bias"):
        tensors.pop(unused, None)

    def take(name: str) -> np.ndarray:
        return tensors.pop(prefix + name)

    def norm(name: str) -> PyTree:
        return {"scale": take(f"{name}.weight"), "bias": take(f"{name}.bias")}

    def dense(*names: str, scale: np.ndarray | float = 1) -> PyTree:
        kernel = np.concatenate([take(f"{name}.weight") for name in names]).T
        bias = np.concatenate([take(f"{name}.bias") for name in names])
        return {"kernel": kernel * scale, "bias": bias * scale}

    def block(at: str) -> PyTree:
        scales = [take(f"{at}.layer_scale{i}.lambda1") for i in (1, 2)]
        return {
            "norm1": norm(f"{at}.norm1"),
            "qkv": dense(*(f"{at}.attention.attention.{x}" for x in ("query", "key", "value"))),
            "out": dense(f"{at}.attention.output.dense", scale=scales[0]),
            "norm2": norm(f"{at}.norm2"),
            "fc1": dense(f"{at}.mlp.fc1"),
            "fc2": dense(f"{at}.mlp.fc2", scale=scales[1]),
        }

    positions = take("embeddings.position_embeddings")[0]
    projection = "embeddings.patch_embeddings.projection"
    return module, {
        "class_token": take("embeddings.cls_token")[0, 0] + positions[0],
        "positions": positions[1:].reshape(module.grid, module.grid, width),
        "patches": {
            "kernel": take(f"{projection}.weight").transpose(2, 3, 1, 0).reshape(-1, width),
            "bias": take(f"{projection}.bias"),
        },
        "norm": norm("layernorm"),
        **{f"block_{i}": block(f"encoder.layer.{i}") for i in range(module.count)},
    }
