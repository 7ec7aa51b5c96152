"""Random flips and shifts of uint8 images, and their conversion to network inputs."""

import numpy as np

from tsa_jax.data import draws


def to_inputs(images: np.ndarray) -> np.ndarray:
    """Converts uint8 pixels to float32 in [0, 1]."""
    inputs = images.astype(np.float32)
    inputs /= 255
    return inputs


def max_shift_for(size: int) -> int:
    """Returns the largest shift, in pixels in each direction, for images of this size."""
    return size // 8


def draw_flips(keys: np.ndarray) -> np.ndarray:
    """Draws whether to flip, with probability ½, for each key."""
    return keys < np.uint64(1 << 63)


def draw_augmentation(
    keys: np.ndarray, size: int, mirror: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draws a flip and a crop for each key.

    Returns:
        Whether to flip, and the top and left of the crop in an image that is padded by
        `max_shift_for(size)` on every side. Each has the shape of `keys`.
    """
    top, left = (
        draws.below(draws.nth(keys, i), 2 * max_shift_for(size) + 1, np.int32) for i in (0, 1)
    )
    return draw_flips(draws.nth(keys, 2)) if mirror else np.zeros(keys.shape, bool), top, left


def flip(images: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Flips horizontally those of `images [..., H, W, 3]` where `chosen [...]` is true."""
    images = images.copy()
    images[chosen] = images[chosen].take(np.arange(images.shape[-2])[::-1], axis=-2)
    return images


def shift_and_flip(images: np.ndarray, keys: np.ndarray, mirror: bool) -> np.ndarray:
    """Randomly shifts each image by up to an eighth of its size, and flips some if `mirror`.

    The gap is filled by reflection where mirroring is harmless, and otherwise with the edge
    pixels: a reflection would add strokes to a character.
    """
    size = images.shape[-2]
    max_shift, (flipped, top, left) = (
        max_shift_for(size),
        draw_augmentation(keys.ravel(), size, mirror),
    )
    flat = images.reshape(-1, size, size, 3)
    if mirror:
        flat = flip(flat, flipped)
    border = np.pad(np.arange(size), max_shift, mode="reflect" if mirror else "edge")
    # Gather whole rows, pad them, and crop through a sliding-window view. This copies long runs of
    # bytes, which is much faster than indexing single pixels.
    each = np.arange(len(flat))
    wide = flat[each[:, None], border[top[:, None] + np.arange(size)]]
    wide = np.concatenate(
        [
            wide.take(border[:max_shift], axis=2),
            wide,
            wide.take(border[max_shift + size :], axis=2),
        ],
        axis=2,
    ).reshape(len(flat), size, 3 * len(border))
    windows = np.lib.stride_tricks.sliding_window_view(wide, 3 * size, axis=2)
    return windows[each, :, 3 * left].reshape(images.shape)
