"""Shared test set-up: eight CPU devices, private caches, and the optional real data."""

import os
import pathlib

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps decoded images and compiled programs out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TSA_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder with cifar100.zip, omniglot/ and traffic_signs.zip."""
    folder = os.environ.get("TSA_JAX_TEST_DATA")
    if not folder or not pathlib.Path(folder).is_dir():
        pytest.skip("set TSA_JAX_TEST_DATA to a folder holding the real datasets")
    return pathlib.Path(folder).resolve()
