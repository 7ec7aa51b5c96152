import concurrent.futures
import hashlib
import http.server
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.data import helpers
from tests.data.helpers import PIXELS, assert_standard, contents, layout, tarred, write, zipped
from tsa_jax.core.errors import UserError
from tsa_jax.data import load_dataset
from tsa_jax.data.images.benchmarks import BENCHMARKS, Download
from tsa_jax.data.images.catalog import locate, natural_size
from tsa_jax.io.files import cache_root

ARCHIVE = tarred(helpers.cifar100(PIXELS), "gz")


def test_a_bare_name_is_found_in_the_data_folder(tmp_path):
    write(tmp_path, {"pets.zip": zipped(layout("{split}/{name}/{file}"))})
    (dataset,) = load_dataset("pets", data_dir=tmp_path)
    assert_standard(dataset)
    assert (dataset.name, dataset.mirror) == ("pets", False)
    with pytest.raises(UserError, match=r"did you mean pets.*cifar_fs, omniglot"):
        load_dataset("pest", data_dir=tmp_path)
    with pytest.raises(UserError, match="photos/pets does not exist"):
        load_dataset("photos/pets", data_dir=tmp_path)


def test_sizes_and_locations_need_no_data(tmp_path, monkeypatch):
    specs = ["cifar_fs", "omniglot", "miniImageNet", "aircraft_birds_fungi", "./omniglot", "tfds:x"]
    assert [natural_size(spec) for spec in specs] == [32, 28, 84, 84, 32, 32]
    monkeypatch.chdir(write(tmp_path, {"pets/a": "", "omniglot/a": ""}))
    for name in ("omniglot", "regression", "tfds:x", "traffic_signs"):
        assert locate(name, "data") == name
    assert locate("pets", "data") == str(tmp_path / "pets")
    assert locate("./omniglot", "data") == str(tmp_path / "omniglot")


@pytest.mark.parametrize(
    ("name", "message"),
    [("tiered_imagenet", "_labels.pkl"), ("aircraft_birds_fungi", "meta-dataset/FGVC_Aircraft")],
)
def test_missing_data_says_which_files_to_put_where(tmp_path, name, message):
    with pytest.raises(UserError, match=f"Put .*{message}.* in {tmp_path}"):
        load_dataset(name, data_dir=tmp_path)


@pytest.mark.slow
def test_importing_loads_no_reader_libraries():
    heavy = ["PIL", "pooch", "h5py", "tensorflow_datasets"]
    code = f"import sys, tsa_jax.data; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.fixture
def publisher(monkeypatch):
    """A loopback server in place of CIFAR-100's. It sends the replies appended to the list."""
    replies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = replies.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/cifar-100-python.tar.gz"
        download = Download(url, f"md5:{hashlib.md5(ARCHIVE).hexdigest()}")
        local = BENCHMARKS["cifar_fs"]._replace(downloads=(download,))
        monkeypatch.setitem(BENCHMARKS, "cifar_fs", local)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("TSA_JAX_OFFLINE")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield replies
        server.shutdown()


def test_a_download_happens_once_and_only_when_allowed(tmp_path, publisher, monkeypatch):
    publisher.append((200, ARCHIVE, len(ARCHIVE)))
    message = r"downloads are off. Put cifar-100-python.tar.gz"
    with pytest.raises(UserError, match=message):
        load_dataset("cifar_fs", data_dir=tmp_path, download=False)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=message):
        patch.setenv("TSA_JAX_OFFLINE", "1")
        load_dataset("cifar_fs", data_dir=tmp_path)
    assert len(publisher) == 1
    for download in (True, True, False):
        (dataset,) = load_dataset("cifar_fs", data_dir=tmp_path, download=download)
        np.testing.assert_equal(contents(dataset), PIXELS)
    assert list(tmp_path.iterdir()) == []


def test_loads_at_the_same_time_share_one_download(tmp_path, publisher):
    publisher.extend([(200, ARCHIVE, len(ARCHIVE))] * 3)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(lambda _: load_dataset("cifar_fs", data_dir=tmp_path), range(3)))
    assert len(publisher) == 2
    np.testing.assert_equal([contents(*found) for found in loaded], [PIXELS] * 3)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((404, b"", 0), "Could not download .*404"),
        ((200, ARCHIVE[:999], len(ARCHIVE)), "Could not download"),
        ((200, b"<html>", 6), "wrong checksum"),
    ],
)
def test_a_failed_download_leaves_no_file(tmp_path, publisher, reply, message):
    publisher.extend([reply, (200, ARCHIVE, len(ARCHIVE))])
    with pytest.raises(UserError, match=f"{message}.*Put cifar-100-python.tar.gz"):
        load_dataset("cifar_fs", data_dir=tmp_path)
    assert list((cache_root() / "downloads").iterdir()) == []
    np.testing.assert_equal(contents(*load_dataset("cifar_fs", data_dir=tmp_path)), PIXELS)
