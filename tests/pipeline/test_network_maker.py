"""An NNX network in a run: the seed draws its weights, or a warning says that it does not."""

import jax
import pytest
from flax import nnx

from tests.learners.helpers import flat
from tsa_jax.models import as_model, from_nnx
from tsa_jax.pipeline import presets


def seeded(outputs, rngs):
    return nnx.Linear(1, outputs, rngs=rngs)


def unseeded(outputs):
    return seeded(outputs, nnx.Rngs(0))


@pytest.mark.parametrize("network", [seeded, unseeded])
def test_two_seeds_differ_or_the_run_says_why_not(network, caplog):
    def weights(seed):
        settings = {"dataset": "regression", "method": "maml", "network": network, "seed": seed}
        plan, _ = presets.resolve(settings)
        return flat(as_model(plan.network(1)).init(jax.random.key(seed), None))

    from_nnx._say_once.cache_clear()
    same = (weights(0) == weights(1)).all()
    assert same == ("the seed does not change them" in caplog.text) == (network is unseeded)
