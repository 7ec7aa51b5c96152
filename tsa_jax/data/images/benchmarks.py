"""The standard datasets: what their files are called, and how to download the public ones."""

import os
import pathlib
import sys
import urllib.parse
from collections.abc import Sequence
from typing import NamedTuple

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, reason
from tsa_jax.io.files import cache_root
from tsa_jax.io.locks import cache_lock


class Download(NamedTuple):
    """A file to fetch, with its checksum in the form `md5:HEX`."""

    url: str
    checksum: str


class Benchmark(NamedTuple):
    """A named dataset.

    Attributes:
        size: The usual image size.
        classes: The standard numbers of train, val and test classes.
        names: What its folder or archive may be called, without case or punctuation.
        loose: A regular expression for its files, if they are directly in the data folder.
        wanted: A description of its files, for the error message when they are missing.
        mirror: Whether a horizontal flip keeps the class.
        downloads: The publisher's files, where they can be fetched without an account.
    """

    size: int
    classes: tuple[int, int, int]
    names: tuple[str, ...]
    loose: str
    wanted: str
    mirror: bool = True
    downloads: tuple[Download, ...] = ()


def _hsml(folder: str, pickle: str, *names: str) -> Benchmark:
    """Describes one of the three photo datasets of HSML (Yao et al., 2019)."""
    return Benchmark(
        size=84,
        classes=(64, 16, 20),
        names=(folder.replace("_", "").lower(), *names),
        loose=rf"{pickle}-[a-z]+\.pkl",
        wanted=f"HSML's meta-dataset/{folder}/{{train,val,test}}/<class>/<image>, or "
        f"meta-dataset/{pickle}-{{train,val,test}}.pkl",
    )


_OMNIGLOT = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"

BENCHMARKS = {
    "cifar_fs": Benchmark(
        size=32,
        classes=(64, 16, 20),
        names=("cifarfs", "cifar100", "cifar100python"),
        loose=r"cifar_fs_[a-z]+\.pickle",
        wanted="cifar-100-python.tar.gz, Bertinetto's cifar100.zip, or "
        "CIFAR_FS_{train,val,test}.pickle",
        downloads=(
            Download(
                "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
                "md5:eb9058c3a382ffc7106e4002c42a8d85",
            ),
        ),
    ),
    "omniglot": Benchmark(
        size=28,
        classes=(4 * 1028, 4 * 172, 4 * 423),
        names=("omniglot", "omniglotpy", "omniglotresized"),
        loose=r"images_(background|evaluation)(\.zip)?",
        wanted="omniglot/images_background.zip and omniglot/images_evaluation.zip",
        mirror=False,
        downloads=(
            Download(f"{_OMNIGLOT}/images_background.zip", "md5:68d2efa1b9178cc56df9314c21c6e718"),
            Download(f"{_OMNIGLOT}/images_evaluation.zip", "md5:6b91aef0f799c5bb55b94e3f2daec811"),
        ),
    ),
    "mini_imagenet": Benchmark(
        size=84,
        classes=(64, 16, 20),
        names=("miniimagenet",),
        loose=r"mini-imagenet-cache-[a-z]+\.pkl|miniImageNet_category_split_\w+\.pickle",
        wanted="a folder mini_imagenet/ with mini-imagenet-cache-{train,val,test}.pkl, the "
        "miniImageNet_category_split_*.pickle files, or images/ and {train,val,test}.csv",
    ),
    "tiered_imagenet": Benchmark(
        size=84,
        classes=(351, 97, 160),
        names=("tieredimagenet",),
        loose=r"[a-z]+_(images_png\.pkl|images\.npz|labels\.pkl)",
        wanted="a folder tiered_imagenet/ with {train,val,test}_labels.pkl and either "
        "{train,val,test}_images_png.pkl or {train,val,test}_images.npz",
    ),
    "aircraft": _hsml("FGVC_Aircraft", "Aircraft", "aircraft"),
    "birds": _hsml("CUB_Bird", "Bird", "birds", "bird"),
    "fungi": _hsml("FGVCx_Fungi", "Fungi", "fungi"),
}

MIXTURES = {"aircraft_birds_fungi": ("aircraft", "birds", "fungi")}

CURVES = ("regression", "regression2", "regression5", "regression_hsml")
"""The names of the generated regression suites. They are never looked up as files."""

# Bertinetto et al., "Meta-learning with differentiable closed-form solvers", 2019.
CIFAR_FS_HELD_OUT = {
    **dict.fromkeys(
        (
            *("beaver", "beetle", "butterfly", "camel", "cattle", "crab", "crocodile", "flatfish"),
            *("lamp", "maple_tree", "motorcycle", "otter", "sea", "shark", "television", "tractor"),
        ),
        "val",
    ),
    **dict.fromkeys(
        (
            *("baby", "bed", "bicycle", "chimpanzee", "fox", "leopard", "man", "pickup_truck"),
            *("plain", "poppy", "rocket", "rose", "snail", "sweet_pepper", "table", "telephone"),
            *("wardrobe", "whale", "woman", "worm"),
        ),
        "test",
    ),
}


def offline() -> bool:
    """Returns whether `TSA_JAX_OFFLINE` forbids downloads."""
    return os.environ.get("TSA_JAX_OFFLINE", "").lower() not in ("", "0", "false", "no")


def download_path(download: Download) -> pathlib.Path:
    """Returns where in the cache a download is kept."""
    return cache_root() / "downloads" / download.url.rpartition("/")[2]


def fetch(downloads: Sequence[Download], remedy: str) -> list[pathlib.Path]:
    """Downloads the files that are not in the cache, and returns the paths of all of them.

    A file gets its final name only once its checksum is right. `remedy` ends any error message.
    """
    for download in downloads:
        if not (path := download_path(download)).exists():
            with cache_lock(path.parent, path.name):
                if not path.exists():
                    _retrieve(download, path, remedy)
    return [download_path(download) for download in downloads]


def _retrieve(download: Download, path: pathlib.Path, remedy: str) -> None:
    import pooch

    pooch.get_logger().setLevel("WARNING")
    notice(f"Downloading {download.url} to {path.parent}.")
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=30)
    try:
        pooch.retrieve(
            download.url, download.checksum, path.name, path.parent, downloader=downloader
        )
    except OSError as error:  # The errors of `requests` are among these.
        host = urllib.parse.urlsplit(download.url).netloc
        raise UserError(
            f"Could not download {path.name} from {host} ({reason(error)}). {remedy}"
        ) from error
    except ValueError as error:
        raise UserError(
            f"The download of {download.url} has the wrong checksum, so it was deleted: it "
            f"was cut off, or the server sent something else. {remedy}"
        ) from error
