"""URLs. Whatever needs a cloud client is in `beside_a_bucket.py`, which runs with no network."""

import pathlib
import subprocess
import sys

import pytest

from experiments import emulated_bucket
from tsa_jax import UserError, run
from tsa_jax.io import files

pytestmark = pytest.mark.slow


def test_everything_that_needs_a_bucket(tmp_path):
    if why := emulated_bucket.obstacle():
        pytest.skip(why)
    tests = pathlib.Path(__file__).with_name("beside_a_bucket.py")
    command = [sys.executable, "-m", "pytest", str(tests), f"--basetemp={tmp_path}", "-q"]
    done = subprocess.run(emulated_bucket.beside(command), capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_a_url_is_never_taken_for_a_local_folder():
    for spelling in ("gs://runs/a", "gs://runs/a/", pathlib.Path("gs://runs/a")):
        assert files.full_name(files.as_path(spelling).absolute() / "b") == "gs://runs/a/b"
    for local in ("/gs/runs", "runs/gs://a", "c:/runs", "a[1]"):
        assert files.as_path(local) == pathlib.Path(local)


@pytest.mark.parametrize(
    "url", ["gs://", "gs://runs/a[1]", "s3://runs/a#1", "gs://runs/../a", "https://example.com/a"]
)
def test_a_url_that_could_mean_another_place_is_refused(url):
    with pytest.raises(UserError, match="Cannot use"):
        files.as_path(url)


@pytest.mark.parametrize("flag", ["dataset", "data_dir"])
def test_data_in_a_bucket_is_refused_by_name(flag, tmp_path):
    with pytest.raises(UserError, match=f"--{flag} cannot be a URL"):
        run(tmp_path, **{flag: "gs://runs/photos"})


def test_a_missing_client_is_named(monkeypatch):
    def absent(*arguments, **options):
        raise ImportError

    monkeypatch.setattr("fsspec.filesystem", absent)
    with pytest.raises(UserError, match="pip install s3fs"):
        files.as_path("s3://runs/a").exists()
