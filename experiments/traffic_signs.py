"""Builds the traffic-sign subset of the results from GTSRB (Stallkamp et al. 2011).

python -m experiments.traffic_signs GTSRB_Final_Training_Images.zip data/traffic_signs.zip

The source may also be that archive unpacked. Of each of the 43 classes, 120 evenly spaced training
images are resized whole to 32 x 32. The classes were split 25/8/10 at random, once.
"""

import argparse
import contextlib
import io
import pathlib
import re
import zipfile
from collections.abc import Callable, Iterable

from PIL import Image

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason
from tsa_jax.io.files import write_atomically

CLASSES, IMAGES, SIDE = 43, 120, 32
VAL = (6, 9, 19, 25, 26, 35, 36, 38)
TEST = (5, 7, 12, 13, 14, 15, 29, 31, 33, 42)
_IMAGE = re.compile(r"(?:^|/)Final_Training/Images/(\d{5})/\d{5}_\d{5}\.ppm$")  # Track and frame.


def _chosen(names: Iterable[str], source: pathlib.Path) -> dict[str, str]:
    """The source's file for each file of the subset."""
    files: dict[int, list[str]] = {}
    for name in sorted(names):
        if found := _IMAGE.search(name):
            files.setdefault(int(found[1]), []).append(name)
    chosen = {}
    for number in range(CLASSES):
        if (count := len(files.get(number, ()))) < IMAGES:
            raise UserError(
                f"{source} has {count} images in Final_Training/Images/{number:05}, and {IMAGES} "
                "are needed. Give GTSRB_Final_Training_Images.zip, whole or unpacked."
            )
        split = "val" if number in VAL else "test" if number in TEST else "train"
        for i in range(IMAGES):
            name = f"traffic_signs/{split}/sign_{number:02}/{i:03}.png"
            chosen[name] = files[number][i * (count - 1) // (IMAGES - 1)]
    return chosen


def _small(read: Callable[[str], bytes], name: str) -> bytes:
    try:
        image = Image.open(io.BytesIO(read(name))).convert("RGB")
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"{name} cannot be read: {reason(error)}.") from None
    image.resize((SIDE, SIDE), Image.Resampling.LANCZOS).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def build(source: pathlib.Path, output: pathlib.Path) -> None:
    """Writes the subset as a zip of `traffic_signs/{train,val,test}/<class>/<image>`."""
    if output.exists():
        raise UserError(f"{output} exists. Choose another name, or delete it.")
    with contextlib.ExitStack() as stack:
        read: Callable[[str], bytes]
        if source.is_dir():
            paths = {path.as_posix(): path for path in source.resolve().rglob("*.ppm")}
            names, read = list(paths), lambda name: paths[name].read_bytes()
        elif zipfile.is_zipfile(source):
            archive = stack.enter_context(zipfile.ZipFile(source))
            names, read = archive.namelist(), archive.read
        else:
            raise UserError(f"There is no folder or zip file at {source}.")
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as subset:
            for name, original in _chosen(names, source).items():
                subset.writestr(zipfile.ZipInfo(name), _small(read, original))  # With no date.
    write_atomically(output, buffer.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=pathlib.Path, help="GTSRB's training images.")
    parser.add_argument("output", type=pathlib.Path, help="The zip file to write.")
    given = parser.parse_args()
    try:
        build(given.source, given.output)
    except (UserError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"Wrote {CLASSES * IMAGES:,} images to {given.output}")


if __name__ == "__main__":
    main()
