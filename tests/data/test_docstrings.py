"""The examples in the docstrings of `tsa_jax.data` run, and print what they show."""

import doctest
import sys

import pytest

from tsa_jax import data


@pytest.mark.parametrize("name", data.__all__)
def test_a_public_name_has_an_example_that_runs(name):
    public = getattr(data, name)
    names = dict(vars(sys.modules[public.__module__]))
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
