"""The optimiser's parts, against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from mlmshrink.engine.optimiser.cone import Cone
from mlmshrink.engine.optimiser.differences import differences
from mlmshrink.engine.optimiser.quadratic import minimise_quadratic
from mlmshrink.engine.optimiser.smooth import minimise_smooth


@pytest.mark.parametrize("free", [0, 2])
@pytest.mark.parametrize("sizes", [(1,), (1, 1, 1), (2,), (3, 1), (2, 2)])
def test_a_quadratic_falls_as_far_as_a_search_over_roots_takes_it(sizes, free):
    cone, rng = Cone(sizes), np.random.default_rng(len(sizes) + free)
    m, shape = cone.n_parameters, cone.in_block.shape
    for _ in range(5):
        half, root = rng.normal(size=(m + free, 3 * (m + free))), rng.normal(size=shape)
        hessian, gradient = half @ half.T / len(half), 5 * rng.normal(size=m + free)
        start = cone.to_vector((root * cone.in_block) @ (root * cone.in_block).T)

        def height(change, hessian=hessian, gradient=gradient):
            return change @ (gradient + hessian @ change / 2)

        def from_root(x, start=start):
            factor = x[free:].reshape(shape) * cone.in_block
            return height(np.r_[cone.to_vector(factor @ factor.T) - start, x[:free]])

        best = optimize.minimize(from_root, np.r_[np.zeros(free), np.eye(shape[0]).ravel()])
        model = np.vstack([gradient, hessian])[None]
        (change,), (fall,) = minimise_quadratic(cone, start[None], model)
        assert np.linalg.eigvalsh(cone.to_matrix(start + change[:m]))[0] > -1e-10
        assert fall == pytest.approx(-height(change), abs=1e-10)
        assert fall == pytest.approx(-best.fun, rel=1e-3, abs=1e-8)


def test_a_member_without_a_minimum_leaves_the_others_alone():
    sound = [[-2.0, 1.0], [1.0, 0.0], [0.0, 1.0]]
    models = np.array([sound, sound, sound])
    models[0, 1, 0], models[1, 2, 1] = np.nan, -1
    change, fall = minimise_quadratic(Cone([1]), np.ones((3, 1)), models)
    assert_allclose(fall, [np.nan, np.nan, 2.5])
    assert_allclose(change[2], [2, -1])


@pytest.mark.parametrize(("central", "error"), [(False, 1e-3), (True, 1e-7)])
def test_differences_in_batches_give_the_derivatives(central, error):
    point = np.array([0.3, -1.0, 2.0])

    def function(changes):
        return [np.sin(point + changes), (point + changes).prod(axis=1)]

    centre, steps = function(np.zeros((1, 3))), np.array([1e-4, 2e-4, 3e-4])
    sines, product = differences(function, steps, centre, 2, central=central)
    assert_allclose(sines, np.diag(np.cos(point)), atol=error)
    assert_allclose(product, point.prod() / point, atol=error)


def valley(positions):
    """Rosenbrock's function, which cannot be computed far from the origin."""
    values = np.where(np.abs(positions).max(axis=1) < 2.5, optimize.rosen(positions.T), np.nan)
    return values, optimize.rosen_der(positions.T).T


@pytest.mark.parametrize("secants", [False, True])
@pytest.mark.parametrize(
    "bounds",
    [
        [[-9, -9, -9], [9, 9, 9]],
        [[-9, -9, 0], [0.6, 9, 9]],
        [[0.5, -9, 0.5], [0.5, 9, 9]],
        [[1.2, 1.2, 1.2], [1.2, 1.2, 1.2]],
    ],
)
def test_a_smooth_function_falls_as_far_as_scipy_takes_it(bounds, secants):
    bounds, starts = np.array(bounds, float), np.array([[0.1, 1, 2], [2, 0.1, -1]])
    found = minimise_smooth(
        valley, starts, 1e-9, bounds=bounds, hessians=np.eye(3)[None] if secants else None
    )
    best = optimize.minimize(
        optimize.rosen, starts[0], jac=optimize.rosen_der, bounds=bounds.T, tol=1e-14
    )
    assert_allclose(found.values, best.fun, atol=1e-6)
    assert_allclose(found.positions, [best.x] * 2, atol=2e-3)


def test_a_search_with_a_biased_gradient_ends_soon_at_its_best_point():
    seen = []

    def biased(positions):
        seen.append((positions**2).sum())
        return np.array(seen[-1:]), 2 * positions + 0.02

    found = minimise_smooth(biased, np.array([[0.003, 0.0]]), 1e-9, hessians=np.eye(2)[None])
    assert found.values[0] == min(seen) == (found.positions**2).sum()
    assert len(seen) < 4
