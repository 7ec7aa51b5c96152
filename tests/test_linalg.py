import jax
import numpy as np
import pytest

from tsa_jax.core import linalg

RNG = np.random.default_rng(0)
ROOTS = np.float32(RNG.normal(size=(3, 9, 6)))


@pytest.mark.parametrize("columns", [(), (4,)])
def test_solves_and_their_gradients_match_lapack_without_calling_it(columns):
    right = np.float32(RNG.normal(size=(3, 6, *columns)))

    def solved(solve):
        def total(root, right):
            found = solve(root.T @ root + np.eye(6, dtype=np.float32), right)
            return (found**2).sum(), found

        return jax.jit(jax.vmap(jax.grad(total, (0, 1), has_aux=True)))

    ours = solved(lambda a, b: linalg.solve_factored(linalg.cholesky(a), b))
    for found, expected in zip(
        *(jax.tree.leaves(f(ROOTS, right)) for f in (ours, solved(jax.numpy.linalg.solve))),
        strict=True,
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert "lapack" not in ours.lower(ROOTS, right).as_text()


def test_the_inverse_factor_and_its_two_derivatives_match_lapack():
    def derivatives(invert):
        def total(scale):
            return (invert(scale * ROOTS[0].T @ ROOTS[0] + np.eye(6)) * ROOTS[1, :6]).sum()

        return [jax.jit(f)(0.5) for f in (total, jax.grad(total), jax.grad(jax.grad(total)))]

    expected = derivatives(lambda x: jax.numpy.linalg.inv(jax.numpy.linalg.cholesky(x)))
    np.testing.assert_allclose(derivatives(linalg.inverse_cholesky), expected, rtol=1e-4)
