"""Converting images of any bit depth to 8 bits.

A camera or a scanner often writes 10, 12 or 14 bits into a 16-bit file without saying so. The
bits in use are judged from the largest value, over a whole dataset, so that a dark image stays
darker than a bright one.
"""

import numpy as np

from tsa_jax.core.errors import UserError

MAX_BITS = 32


def check_bit_depth(bits: int | None) -> None:
    if bits is not None and not 8 <= bits <= MAX_BITS:
        raise UserError(f"bit_depth must be from 8 to {MAX_BITS}, not {bits}.")


def bits_for(peak: int) -> int:
    """Returns the smallest bit depth among 8, 10, 12, ... that can hold the value `peak`."""
    return max(8, (peak.bit_length() + 1) // 2 * 2)


def to_uint8(array: np.ndarray, bits: int | None, name: str) -> tuple[np.ndarray, int | None]:
    """Scales an image to uint8.

    Args:
        array: `[H, W]`, or `[H, W, 2 to 4]`, where a second or fourth channel is opacity.
        bits: The bit depth of integer values. By default, the smallest that holds this array.
        name: What error messages call the image.

    Returns:
        The pixels, and the largest original value if `array` holds integers other than uint8.
    """
    if array.dtype == np.uint8:
        return array, None
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} holds {array.dtype}, not pixels. Give uint8 values.")
    whole = array.dtype.kind in "iu"
    low, high = float(array.min()), float(array.max())
    if not -1e-3 <= low <= high <= (2**MAX_BITS - 1 if whole else 1 + 1e-3):
        raise UserError(
            f"{name} has {array.dtype} values from {low:g} to {high:g}. Give integers from 0 up, "
            "or floats from 0 to 1."
        )
    if not whole:
        return np.rint(array.astype(np.float32) * 255).astype(np.uint8), None
    if array.ndim == 2 or array.shape[2] == 3:
        return _shifted(array, bits or bits_for(int(high))), int(high)
    colour, opacity = array[..., :-1], array[..., -1]
    peak = int(colour[opacity > 0].max(initial=0))
    bits = bits or bits_for(peak)
    bands = _shifted(colour, bits), _shifted(opacity, max(bits, bits_for(int(opacity.max()))))
    return np.dstack(bands), peak


def _shifted(array: np.ndarray, bits: int) -> np.ndarray:
    return np.minimum(array.astype(np.uint32) >> (bits - 8), 255).astype(np.uint8)
