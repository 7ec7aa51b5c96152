"""Fetching a publisher's files into the cache."""

import os
import pathlib
import sys
import urllib.parse
from collections.abc import Sequence

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, reason
from tsa_jax.data.images.benchmarks import Download
from tsa_jax.io.files import cache_root
from tsa_jax.io.locks import cache_lock


def offline() -> bool:
    return os.environ.get("TSA_JAX_OFFLINE", "").lower() not in ("", "0", "false", "no")


def destination(download: Download) -> pathlib.Path:
    return cache_root() / "downloads" / download.url.rpartition("/")[2]


def fetch(downloads: Sequence[Download], remedy: str) -> list[pathlib.Path]:
    """Downloads what is missing. A file gets its name only once its checksum is right."""
    for download in downloads:
        if not (path := destination(download)).exists():
            with cache_lock(path.parent, path.name):
                if not path.exists():
                    _retrieve(download, path, remedy)
    return [destination(download) for download in downloads]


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
