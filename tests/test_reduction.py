"""From rows to cross-products, with and without a response, against NumPy on whole columns."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlmshrink.arrays import rank_keys
from mlmshrink.engine.rows.problem import reduce_rows
from mlmshrink.engine.sparse.buckets import bucketed
from mlmshrink.fitting.reduce import row_source
from mlmshrink.formula.learn import learn

COUNT = 300


def learnt(fixed, weighted=False):
    rng = np.random.default_rng(0)
    data = {name: rng.normal(size=COUNT) for name in ("y", "x", "z")}
    data |= {"a": rng.integers(20, size=COUNT), "b": rng.integers(7, size=COUNT)}
    data["year"] = 2000 + data["x"]
    weights = rng.uniform(1, 3, size=COUNT) if weighted else None
    return learn(f"y ~ {fixed} + (x + z | a) + (z | b)", data, weights, {})[:2]


@pytest.mark.parametrize("response", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(
    ("fixed", "kept"),
    [
        ("0", []),
        ("x + offset(z)", [0, 1]),
        ("year + I(year**2)", [0, 1, 2]),
        ("x + I(2 * x) + z", [0, 1, 3]),
    ],
)
def test_products_are_those_of_the_working_columns(fixed, kept, weighted, response):
    design, rows = learnt(fixed, weighted)
    source = row_source(design, rows, response=response)
    problem = reduce_rows(replace(source, chunks=[slice(0, 110), slice(110, COUNT)]))
    layout, products, whole = problem.layout, problem.products, slice(0, COUNT)
    y = (rows.values[design.response][0] - rows.offset(design)) * response
    columns = problem.fixed_map.T @ np.vstack([rows.build(design.fixed, whole)[kept], y])
    random = problem.random_map.T @ np.vstack([rows.build(g, whole) for g in design.groups])

    assert_array_equal(problem.kept, kept)
    assert_allclose(products.fixed, columns * rows.precisions @ columns.T, atol=1e-6)
    assert_allclose(problem.fixed_means, columns[:-1].mean(axis=1), atol=1e-8)
    assert problem.spread.response_sd == pytest.approx(y.std(ddof=1))
    for f, codes in enumerate(source.codes):
        z = random[layout.columns[f]]
        members = (codes[:, None] == np.arange(layout.levels[f])) * rows.precisions[:, None]
        assert_allclose(products.within[f], z[:, None] * z @ members, atol=1e-9)
        border = layout.of_factor(products.random_fixed, f)
        assert_allclose(border, columns[:, None] * z @ members, atol=1e-6)
    if not response:
        assert not products.fixed[-1].any()
        assert not products.random_fixed[-1].any()


def test_a_well_conditioned_design_builds_each_chunk_once():
    source, built = row_source(*learnt("x")), []

    def build(chunk):
        built.append(chunk)
        return source.build(chunk)

    chunks = [slice(0, 110), slice(110, COUNT)]
    reduce_rows(replace(source, chunks=chunks, build=build))
    assert built == chunks


@pytest.mark.parametrize("count", [1, 2, 7, 10])
def test_a_robust_source_centres_on_medians(count):
    source = replace(row_source(*learnt("x")), chunks=[slice(0, count)], robust=True)
    assert_allclose(source.sample().mean(axis=1), np.median(source.build(slice(0, count)), axis=1))


def test_a_shared_pattern_leaves_the_first_problem_alone():
    first, second = (reduce_rows(row_source(*learnt(fixed))) for fixed in ("x", "z"))
    assert first.with_plan(second.plan).plan is second.plan
    assert first.plan is not second.plan


def test_buckets_are_a_stable_sort():
    rng = np.random.default_rng(0)
    keys, sizes = rng.integers(2, 9, size=50), rng.integers(1, 4, size=50)
    places, bounds = bucketed(keys, 11, sizes)
    order = np.argsort(keys, kind="stable")
    assert_array_equal(places[order], np.cumsum(sizes[order]) - sizes[order])
    assert_array_equal(bounds, [sizes[keys < key].sum() for key in range(12)])


@pytest.mark.parametrize("bound", [10, 10**4, 10**9])
def test_ranks_are_numpys(bound):
    keys = np.random.default_rng(0).integers(bound, size=40)
    expected = np.unique(keys, return_inverse=True)
    assert_array_equal(np.hstack(rank_keys(keys, bound)), np.hstack(expected))
