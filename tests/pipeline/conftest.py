import pytest


@pytest.fixture(scope="module", autouse=True)
def always_small_blocks(small_blocks):
    """Every test here scores tiny tasks."""
