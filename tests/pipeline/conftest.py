import pytest


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    """A block of tiny tasks holds up to 1,024, so these runs would score little but padding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tsa_jax.training.task_mapper._BLOCK_TOTAL", 64)
        yield
