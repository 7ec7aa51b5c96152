"""Shared test set-up: eight CPU devices, private caches, and the optional real data."""

import os
import pathlib

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# Compiling is most of the suite's time, and optimizing is most of compiling. The processes that
# tests start inherit this.
QUICK_COMPILE = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK_COMPILE += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_FLAGS"] = f"{QUICK_COMPILE} --xla_cpu_collective_call_terminate_timeout_seconds=600"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps decoded images and compiled programs out of the user's cache, and downloads off."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TSA_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TSA_JAX_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder with cifar100.zip, omniglot/ and traffic_signs.zip."""
    folder = os.environ.get("TSA_JAX_TEST_DATA")
    if not folder or not pathlib.Path(folder).is_dir():
        pytest.skip("set TSA_JAX_TEST_DATA to a folder holding the real datasets")
    return pathlib.Path(folder).resolve()
