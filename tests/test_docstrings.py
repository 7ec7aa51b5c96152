"""The examples in the package's docstrings run, and print what they show."""

import doctest
import importlib
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tsa_jax

ROOT = pathlib.Path(tsa_jax.__file__).parent
MODULES = [
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
    for path in sorted(ROOT.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"tsa_jax": tsa_jax, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    assert not doctest.testmod(importlib.import_module(name), extraglobs=names).failed
