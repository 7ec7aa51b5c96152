import numpy as np
from scipy.special import softmax

from experiments import bayes_limit
from tsa_jax.data.curves import SUITES, RegressionTasks


def test_the_posterior_matches_plain_sampling_from_the_prior():
    families, noise = SUITES["regression5"]
    rng, oracle = np.random.default_rng(0), bayes_limit.Oracle("regression5", 12)
    draws = [rng.uniform(*np.transpose(f.ranges), (200_000, len(f.ranges))) for f in families]
    x, y = np.array([-2.0, 0.5, 3.0, 4.5]), np.array([0.6, -0.2, -0.4])
    curves = np.array(
        [f.function(x, *d.T[..., None]) for f, d in zip(families, draws, strict=True)]
    )
    weights = softmax(-np.square(curves[..., :3] - y).sum(-1) / (2 * noise**2))
    found = oracle.posterior(x[:3], y, x)
    assert weights.sum(1).min() > 0.02
    np.testing.assert_allclose(found.families, weights.sum(1), atol=0.02)
    np.testing.assert_allclose(found.mean, np.einsum("fs,fsx->x", weights, curves), atol=0.02)


def test_with_many_shots_only_the_noise_is_left():
    found = bayes_limit.scores(RegressionTasks("regression2", shots=60), "val", 30, 9)
    table = bayes_limit.table(found)
    _, name, mse, recognized, _ = table.splitlines()[2].split("|")
    assert name == " all "
    assert 0.08 < float(mse.split()[0]) < 0.11
    assert float(recognized.split()[0]) > 95
