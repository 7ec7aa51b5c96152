"""Which known rows answer each new row, and stacking them into blocks of a few shapes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_FEWEST_ROWS, _BLOCK_ROWS = 64, 4096
_FORECAST_ROWS = 8  # Forecasts often have a support for each new row, so their pieces are small.


class Supports(NamedTuple):
    """New row `i` is answered from the known rows `order[starts[i]:ends[i]]`."""

    order: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return self.ends - self.starts


def whole_tasks(known_tasks: np.ndarray, new_tasks: np.ndarray) -> Supports:
    """Each new row gets all the known rows of its task. Tasks are numbers."""
    order = np.argsort(known_tasks, kind="stable")
    ranges = (np.searchsorted(known_tasks[order], new_tasks, side) for side in ("left", "right"))
    return Supports(order, *ranges)


def latest_before(
    known_tasks: np.ndarray,
    known_times: np.ndarray,
    new_tasks: np.ndarray,
    new_times: np.ndarray,
    most: int,
) -> Supports:
    """Each new row gets the `most` latest known rows of its task that are earlier than itself."""
    times, ranks = np.unique(np.concatenate([known_times, new_times]), return_inverse=True)
    keys = np.concatenate([known_tasks, new_tasks]) * len(times) + ranks
    known, new = np.split(keys, [len(known_tasks)])
    order = np.argsort(known, kind="stable")
    firsts, ends = np.searchsorted(known[order], (new_tasks * len(times), new))
    return Supports(order, np.maximum(firsts, ends - most), ends)


def blocks(supports: Supports, most: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row numbers of stacked supports and of their queries, padded with -1.

    Args:
        most: The size that no support exceeds, in a forecast; otherwise 0.
    """
    padded = np.append(supports.order, -1)
    widths = np.full(len(supports.ends), most) if most else _padded_sizes(supports.sizes)
    for width in np.unique(widths):
        rows, queries = np.flatnonzero(widths == width), _FORECAST_ROWS if most else width
        queries = min(queries, _BLOCK_ROWS)
        # Rows with the same support share it, in pieces of up to `queries` rows.
        keys = supports.starts[rows] * len(padded) + supports.ends[rows]
        rows, keys = rows[np.argsort(keys, kind="stable")], np.sort(keys)
        places = (np.arange(len(rows)) - np.searchsorted(keys, keys)) % queries
        pieces, height = np.cumsum(places == 0) - 1, max(1, _BLOCK_ROWS // max(width, queries))
        new = np.full((-(-(pieces[-1] + 1) // height) * height, queries), -1)
        new[pieces, places] = rows
        for block in np.split(new, len(new) // height):
            first = block[:, :1]
            known = supports.starts[first] + np.arange(width)
            yield padded[np.where((known < supports.ends[first]) & (first >= 0), known, -1)], block


def _padded_sizes(sizes: np.ndarray) -> np.ndarray:
    """Each new shape is compiled, so small sizes grow by 4. Large ones double, to save memory."""
    powers = np.ceil(np.log2(np.maximum(sizes, _FEWEST_ROWS))).astype(int)
    return 2 ** np.where(2**powers <= _BLOCK_ROWS, -(-powers // 2) * 2, powers)
