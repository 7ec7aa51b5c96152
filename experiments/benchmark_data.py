"""Measures how preparing a dataset scales with its images and with their pixels.

    python -m experiments.benchmark_data                  # 1,000 and 10,000 images
    python -m experiments.benchmark_data --images=20000   # 20,000 and 200,000

Times are CPU seconds, so other programs and the disk's speed count little. The heap is the peak
of Python's and NumPy's allocations, taken in a run of its own because tracing is slow.
"""

import io
import itertools
import os
import pathlib
import pickle
import shutil
import statistics
import tempfile
import time
import tracemalloc
import zipfile

import numpy as np
from absl import app, flags
from PIL import Image

from tsa_jax.data import load_dataset

_IMAGES = flags.DEFINE_integer("images", 1000, "Images in the smaller set.", lower_bound=100)
_REPEATS = flags.DEFINE_integer("repeats", 3, "Timed runs of each.", lower_bound=1)
_CLASSES = 50


def write_source(layout: str, folder: pathlib.Path, count: int, side: int) -> pathlib.Path:
    """Noise images, as class folders of PNGs, a zip of those, or one pickled array."""
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
    labels = [i % _CLASSES for i in range(count)]
    if layout == "pickle":
        with open(folder / "images.pkl", "wb") as file:
            pickle.dump({"data": pixels, "labels": labels}, file)
        return folder / "images.pkl"
    with zipfile.ZipFile(folder / "images.zip", "w") as archive:
        for i, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            Image.fromarray(image).save(png := io.BytesIO(), "PNG", compress_level=0)
            archive.writestr(f"{label}/{i}.png", png.getvalue())
    if layout == "zip":
        return folder / "images.zip"
    shutil.unpack_archive(folder / "images.zip", folder / "images")
    return folder / "images"


def measure(
    source: pathlib.Path, side: int, cache: pathlib.Path, repeats: int
) -> tuple[list[float], float, int]:
    """The seconds of each preparation, the seconds to open the result, and the peak heap."""

    def load(fresh: bool) -> float:
        if fresh:
            shutil.rmtree(cache, ignore_errors=True)
        start = time.process_time()
        load_dataset(source, image_size=side)
        return time.process_time() - start

    seconds = [load(fresh=True) for _ in range(repeats)]
    reopen = load(fresh=False)
    tracemalloc.start()
    load(fresh=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, reopen, peak


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    cases = [(_IMAGES.value, 32), (10 * _IMAGES.value, 32), (10 * _IMAGES.value, 84)]
    with tempfile.TemporaryDirectory() as temporary:
        cache, folder = pathlib.Path(temporary, "cache"), pathlib.Path(temporary, "source")
        os.environ["TSA_JAX_CACHE"] = str(cache)
        load_dataset(write_source("zip", folder, 100, 32))  # Imports are not to be timed.
        print("| Layout | Images | Side | Pixels, MB | Prepare, s (range) | Reopen, s | Heap, MB |")
        print("|---|---|---|---|---|---|---|")
        for layout, (count, side) in itertools.product(("folder", "zip", "pickle"), cases):
            shutil.rmtree(folder)
            source = write_source(layout, folder, count, side)
            seconds, reopen, peak = measure(source, side, cache, _REPEATS.value)
            print(
                f"| {layout} | {count:,} | {side} | {count * side * side * 3 / 1e6:.0f} "
                f"| {statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f}) "
                f"| {reopen:.3f} | {peak / 1e6:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    app.run(main)
