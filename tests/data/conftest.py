"""No data test may download anything, or see what another has cached."""

import pytest


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TSA_JAX_OFFLINE", "1")
    monkeypatch.setenv("TSA_JAX_CACHE", str(tmp_path_factory.mktemp("data_cache")))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds_home")))
