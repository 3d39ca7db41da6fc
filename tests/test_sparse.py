"""The sparse factorisation against NumPy's dense one, on every kind of pattern."""

import numpy as np
import pytest
from designs import skewed
from numpy.testing import assert_allclose
from scipy import linalg
from threadpoolctl import threadpool_info, threadpool_limits

from mlmshrink.engine import threads
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import Incidence, cross_products
from mlmshrink.engine.sparse import cholesky, ordering, schedule, supernodes
from mlmshrink.engine.sparse.pattern import analyse


def nested(rng):
    room = skewed(rng, 200, 900)
    school = skewed(rng, 60, 200)[room]
    return [school, room, skewed(rng, 5, 60)[school]], [2, 2, 1]


def neighbours(rng):
    pupil = np.repeat(np.arange(400), 3)
    teacher = (pupil // 3 + rng.integers(4, size=1200)) % 134
    return [pupil, teacher, teacher // 7], [1, 2, 1]


def giant_group(rng):
    codes, widths = neighbours(rng)
    return [np.where(rng.random(1200) < 0.3, 0, codes[0]), *codes[1:]], widths


def crowded(rng):
    codes, widths = neighbours(rng)
    return [*codes, rng.integers(3, size=1200)], [*widths, 2]


PATTERNS = {
    "one factor": lambda rng: ([skewed(rng, 300, 900)], [3]),
    "nested": nested,
    "crossed": lambda rng: ([skewed(rng, 150, 3000), skewed(rng, 300, 3000)], [1, 2]),
    "sparse": lambda rng: ([skewed(rng, n, 600) for n in (300, 200, 120)], [1, 1, 2]),
    "wide blocks": lambda rng: ([skewed(rng, n, 900) for n in (40, 25)], [4, 3]),
    "neighbours": neighbours,
    "giant group": giant_group,
    "crowded": crowded,
}


def build(name, seed):
    rng = np.random.default_rng(seed)
    codes, widths = PATTERNS[name](rng)
    codes = [np.unique(c, return_inverse=True)[1] for c in codes]
    layout = Layout([c.max() + 1 for c in codes], [[k] for k in widths])
    columns = rng.normal(size=(sum(widths) + 1, len(codes[0])))
    incidence = Incidence.of(codes, layout.levels)
    products = cross_products([(slice(None), columns)], incidence, layout, 1)
    lambdas = rng.normal(size=(2, *layout.in_block.shape)) * layout.in_block
    return layout, codes, columns, products, lambdas


def check_against_dense(name, seed):
    layout, codes, columns, products, lambdas = build(name, seed)
    plan = schedule.Plan(analyse(layout, products.edges))
    factor, whole = (cholesky.Cholesky(plan, products, lambdas) for _ in range(2))
    vectors = np.random.default_rng(seed).normal(size=(2, 3, layout.n_effects))
    solved = factor.solve(factor.solve(vectors.copy()), transpose=True)
    for member, root in enumerate(lambdas):
        scaled = root.T @ columns[:-1]
        Z = np.vstack([
            column * (codes[f] == np.arange(layout.levels[f])[:, None])
            for f in layout.factors
            for column in scaled[layout.columns[f]]
        ])  # fmt: skip
        C = Z @ Z.T + np.eye(len(Z))
        inverse = linalg.inv(C)
        assert_allclose(factor.log_determinant[member], np.linalg.slogdet(C)[1], rtol=1e-10)
        assert_allclose(solved[member], vectors[member] @ inverse, atol=1e-9)
        for (f, g), (left, right) in products.edges.items():
            rows, columns_ = (layout.of_factor(np.arange(len(Z)), h) for h in (f, g))
            expected = inverse[rows[:, None, left], columns_[:, right]]
            assert_allclose(whole.inverse_between[f, g][member], expected, atol=1e-9)
        for f in layout.factors:
            where = layout.of_factor(np.arange(len(Z)), f)
            # The blocks come from a sweep that threads share, unless the edges' came first.
            for source in (factor, whole):
                blocks = source.inverse_blocks[f][member]
                assert_allclose(blocks, inverse[where[:, None], where], atol=1e-9)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", PATTERNS)
def test_determinant_solves_and_selected_inverse(name, seed):
    check_against_dense(name, seed)


@pytest.mark.parametrize("name", PATTERNS)
def test_small_panels_shared_between_threads(name, monkeypatch):
    monkeypatch.setattr(supernodes, "_PANEL_WIDTH", 7)
    monkeypatch.setattr(schedule, "_SHARED_WORK", 5e3)
    monkeypatch.setattr(schedule, "_WORK_PER_CALL", 2e4)
    monkeypatch.setattr(schedule, "_PAIRS_PER_TASK", 500)
    monkeypatch.setattr(ordering, "_CALL_COST", 0)
    monkeypatch.setattr(threads, "workers", lambda: 2)
    check_against_dense(name, 2)


@pytest.mark.parametrize("name", ["nested", "neighbours", "giant group", "crowded"])
def test_sparse_designs_stay_sparse(name):
    layout, _, _, products, _ = build(name, 0)
    core = analyse(layout, products.edges).core.supernodes
    assert core.size < 0.3 * core.n_columns**2


def test_blas_threads_are_given_back():
    def counts():
        return {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}

    with threadpool_limits(2):
        with threads.single_threaded_blas():
            with threads.single_threaded_blas():
                assert threads.workers() == 2
            assert counts() == {1}
        assert counts() == {2}
