"""The iterative solver against dense algebra, and its fits against the direct solver's."""

import pickle
import threading
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg
from test_sparse import PATTERNS, build
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from mlmshrink import limits
from mlmshrink.arrays import rank_keys
from mlmshrink.engine import choice, threads
from mlmshrink.engine.iterative import accuracy, krylov, mixing, remainder
from mlmshrink.engine.iterative.bordered import BorderedPlan
from mlmshrink.engine.solver import TOLERANCE
from mlmshrink.engine.sparse import pattern

FORMULA = "y ~ x + (1 | user) + (1 | item)"


def ratings(kind="even", rows=12_000, users=1500, items=400, seed=0):
    """A formula and its table, of a kind that conjugate gradients may dislike."""
    rng = np.random.default_rng(seed)
    user, item, x = rng.integers(users, size=rows), rng.integers(items, size=rows), rng.random(rows)
    third, rare = rng.integers(60, size=rows), rng.random(rows) < 0.01
    if kind == "power law":
        user, item = (rng.zipf(1.2, rows) % count for count in (users, items))
    elif kind == "singletons":
        user, item = rng.integers(rows, size=rows), rng.integers(4 * items, size=rows)
    elif kind == "blocks":
        item = np.where(rare, item, item // 10 * 10 + user % 10)
    elif kind == "movers":
        item = np.where(rng.random(rows) < 0.05, item, user % items)
    elif kind == "chain":
        item = (user * items // users + rng.integers(8, size=rows)) % items
    elif kind == "nested":
        third = item % 20

    def effects(codes):
        return rng.normal(size=codes.max() + 1)[codes]

    sd = {"huge variance": 1000, "zero variance": 0}.get(kind, 0.7)
    y, formula = x + effects(user) + sd * effects(item) + rng.normal(size=rows), FORMULA
    if kind == "slopes":
        y, formula = y + x * (effects(user) + effects(item)), "y ~ x + (x | user) + (x | item)"
    elif kind in ("three factors", "nested"):
        y, formula = y + effects(third), FORMULA + " + (1 | third)"
    return formula, pd.DataFrame({"y": y, "x": x, "user": user, "item": item, "third": third})


def both(formula, data, fit=mlm.lmer, **options):
    return (fit(formula, data, solver=solver, **options) for solver in ("iterative", "direct"))


def assert_agree(found, exact):
    assert (found.solver, exact.solver, found.converged) == ("iterative", "direct", True)
    assert (np.abs(found.params - exact.params) < TOLERANCE.estimates * exact.bse).all()
    assert_allclose(found.bse, exact.bse, rtol=TOLERANCE.errors)
    assert 2 * abs(found.llf - exact.llf) < TOLERANCE.criterion
    for name, blups in exact.ranef().items():
        sds = [np.sqrt(fit.ranef_cov()[name].diagonal(0, 1, 2)) for fit in (found, exact)]
        assert_allclose(*sds, rtol=TOLERANCE.errors)
        assert (np.abs(found.ranef()[name] - blups) <= TOLERANCE.estimates * sds[1]).all(axis=None)
    # No sd is known better than if all rows were its levels.
    sds = [fit.variance_components()["sd"].dropna() for fit in (found, exact)]
    assert_allclose(*sds, rtol=TOLERANCE.estimates / np.sqrt(2 * exact.nobs), atol=1e-4)


@pytest.mark.parametrize("name", PATTERNS)
def test_solves_and_draws_are_exact_and_so_is_the_rest_with_a_probe_for_each_column(
    name, monkeypatch
):
    monkeypatch.setattr(mixing, "LARGEST_CLUSTER", 12)
    monkeypatch.setattr(accuracy, "_FIRST_RANK", 1000)
    layout, _, _, products, lambdas = build(name, 0)
    squares = products.part_grams(layout)[:-1, :-1]
    found, exact = (
        choice.plan_for(layout, products.edges, squares, solver).solver(products, lambdas)
        for solver in ("iterative", "direct")
    )
    assert_allclose(found.log_determinant, exact.log_determinant, atol=1e-6)
    assert_allclose(found.inverse_squares, exact.inverse_squares, atol=1e-5)
    for pair, blocks in exact.inverse_between.items():
        assert_allclose(found.inverse_between[pair], blocks, atol=1e-5)

    units = np.eye(layout.n_effects)[None].repeat(2, axis=0)
    inverse, root = exact.solved(units.copy()), found.draws(units.copy())
    assert_allclose(root.swapaxes(1, 2) @ root, inverse, atol=1e-6)
    halves = units[:, :11].copy()
    assert_allclose(found.half_solve(halves), inverse[:, :11, :11], atol=1e-11)
    assert_allclose(found.finish_solve(halves), inverse[:, :11], atol=1e-7)
    assert_allclose(found.log_determinant, [-np.log(linalg.eigvalsh(c)).sum() for c in inverse])


@pytest.mark.parametrize("name", PATTERNS)
def test_a_border_of_the_smallest_factor_is_exact(name, monkeypatch):
    monkeypatch.setattr(mixing, "LARGEST_CLUSTER", 12)
    monkeypatch.setattr(accuracy, "_FIRST_RANK", 1000)
    layout, _, _, products, (first, second) = build(name, 0)
    squares, small = products.part_grams(layout)[:-1, :-1], int(np.argmin(layout.levels))
    plan, direct = (
        choice.plan_for(layout, products.edges, squares, kind) for kind in ("iterative", "direct")
    )
    plan, units = BorderedPlan(plan, [small]), np.eye(layout.n_effects)[None].repeat(2, axis=0)
    for held in (first, second):
        lambdas = np.array([held, held])
        layout.corner(lambdas, small)[1] *= 30
        found, exact = (each.solver(products, lambdas).refined for each in (plan, direct))
        assert_allclose(found.log_determinant, exact.log_determinant, atol=1e-6)
        assert_allclose(found.inverse_squares, exact.inverse_squares, atol=1e-5)
        for pair, blocks in exact.inverse_between.items():
            assert_allclose(found.inverse_between[pair], blocks, atol=1e-5)
        inverse, root = exact.solved(units.copy()), found.draws(units.copy())
        assert_allclose(root.swapaxes(1, 2) @ root, inverse, atol=1e-6)
        assert_allclose(found.solved(units.copy()), inverse, atol=1e-6)


def test_averaging_over_a_small_factors_variance_does_not_probe_at_each_node(monkeypatch):
    formula, data = ratings("three factors", 6000, 600, 300)
    found, exact = both(formula, data)
    new, probed, probe = data.assign(item=np.roll(data["item"], 1)), [], accuracy.Estimator.__init__
    monkeypatch.setattr(accuracy.Estimator, "__init__", lambda *a: probed.append(probe(*a)))
    ours, theirs = (fit.get_prediction(new).summary_frame() for fit in (found, exact))
    assert len(probed) < len(found._fit.solution.nodes.weights)
    assert_allclose(ours["mean_se"], theirs["mean_se"], rtol=TOLERANCE.errors)
    assert (ours - theirs).abs().le(TOLERANCE.estimates * theirs["mean_se"], axis=0).all(axis=None)


@pytest.mark.parametrize(
    "kind",
    [
        *("even", "power law", "singletons", "blocks", "chain", "huge variance", "zero variance"),
        *("slopes", "three factors", "nested"),
    ],
)
def test_hard_designs_agree_with_the_direct_solver(kind):
    found, exact = both(*ratings(kind))
    assert_agree(found, exact)
    assert_allclose(found.coef_table()["df"], exact.coef_table()["df"], rtol=0.01)
    assert 2 * abs(found.llf - exact.llf) < found.numerical_error["criterion"] + 1e-6
    assert found.singular == exact.singular


def test_more_directions_are_taken_out_where_blocks_are_too_large_for_clusters(monkeypatch):
    monkeypatch.setattr(mixing, "LARGEST_CLUSTER", 1)
    assert_agree(*both(*ratings("nested", 30_000, 3000, 900)))


@pytest.mark.parametrize("within", ["user", "item"])
def test_residual_structures_agree(within):
    formula, data = ratings(rows=5000, users=700, items=300)
    data["t"], data["half"] = data.groupby(within).cumcount(), data["third"] % 2
    series = mlm.AR1(time="t", within=within)
    found, exact = both(formula, data, correlation=series, variance_by="half")
    assert_agree(found, exact)
    assert_allclose(found.coef_table()["df"], exact.coef_table()["df"], rtol=0.01)


@pytest.mark.parametrize(("family", "nagq"), [("binomial", "auto"), ("poisson", 1)])
def test_generalized_models_agree_and_are_saved(family, nagq):
    formula, data = ratings(rows=6000, users=600, items=300)
    data["y"] = (data["y"] > 0.5) * 1 if family == "binomial" else np.exp(data["y"] / 2).round()
    found, exact = both(formula, data, mlm.glmer, family=family, nagq=nagq)
    assert_agree(found, exact)
    assert_agree(pickle.loads(pickle.dumps(found)), exact)
    assert_agree(*(fit.refit(np.roll(data["y"], 1) * data["y"]) for fit in (found, exact)))


def test_tables_tests_and_predictions_agree():
    formula, data = ratings("nested")
    found, exact = both(formula, data)
    new = data.assign(item=data["item"].sample(frac=1, random_state=0).to_numpy()).head(2000)
    for table in (
        lambda fit: fit.shrinkage("item"),
        lambda fit: fit.shrinkage("user"),
        lambda fit: fit.get_prediction().summary_frame(),
        lambda fit: fit.get_prediction(new).summary_frame(),
        lambda fit: fit.get_prediction(new.head(3)).summary_frame(),
    ):
        ours, theirs = table(found), table(exact)
        se = theirs.filter(regex="se$").to_numpy()[:, :1]
        assert_allclose(ours.filter(regex="se$"), theirs.filter(regex="se$"), rtol=TOLERANCE.errors)
        kept = theirs.columns != "unpooled"
        assert (np.abs(ours - theirs).to_numpy()[:, kept] < TOLERANCE.estimates * se).all()
    assert_allclose(found.icc(), exact.icc(), atol=1e-4)
    assert_allclose(*(fit.coef_table(ddf="kenward-roger") for fit in (found, exact)), rtol=0.01)


def test_fitted_values_have_accurate_errors_where_two_levels_errors_cancel():
    formula, data = ratings("movers", 30_000, 5000, 2000, seed=1)
    found, exact = both(formula, data)
    errors = (fit.get_prediction().summary_frame()["mean_se"] for fit in (found, exact))
    assert_allclose(*errors, rtol=found.numerical_error["errors"])


def test_blups_at_a_correlation_of_one_agree_within_their_standard_errors():
    _, data = ratings("even", 4000, 500, 300)
    rng = np.random.default_rng(4)
    slopes, items = 30 * rng.normal(size=500), rng.normal(size=300)
    data["y"] = data["x"] * slopes[data["user"]] + items[data["item"]] + rng.normal(size=4000)
    found, exact = both("y ~ x + (x | user) + (1 | item)", data)
    assert (found.singular, exact.singular) == (True, True)
    gaps = (found.ranef()["user"] - exact.ranef()["user"])["Intercept"].abs()
    assert (gaps < TOLERANCE.estimates * exact.shrinkage("user", "Intercept")["se"]).all()


def test_comparisons_profiles_and_refits_agree():
    formula, data = ratings(rows=6000, users=800, items=300)
    (found, exact), smaller = both(formula, data), both("y ~ x + (1 | user)", data)
    tests = [mlm.compare(*pair) for pair in zip(smaller, (found, exact), strict=True)]
    assert_allclose(*(table["chi2"].iloc[1] for table in tests), atol=TOLERANCE.criterion)
    ends = [fit.profile(["x", "sd(Intercept|item)"]).conf_int() for fit in (found, exact)]
    assert_allclose(*ends, atol=TOLERANCE.estimates * np.ptp(ends[1].to_numpy(), axis=1).min() / 4)
    assert_agree(*(fit.refit(data["y"] + data["x"] ** 2) for fit in (found, exact)))


def test_a_saved_fit_and_one_from_dask_are_the_same_fit():
    formula, data = ratings("slopes", 6000, 600, 300)
    fit = mlm.lmer(formula, data, solver="iterative")
    lazy = mlm.lmer(formula, dd.from_pandas(data, npartitions=3), solver="iterative")
    for other in (pickle.loads(pickle.dumps(fit)), lazy, pickle.loads(pickle.dumps(lazy))):
        assert other.solver == "iterative"
        assert other.llf == pytest.approx(fit.llf, abs=1e-5)
        assert_allclose(other.ranef_cov()["item"], fit.ranef_cov()["item"], atol=1e-6)


def test_neither_the_order_of_the_rows_nor_the_threads_matter(monkeypatch):
    monkeypatch.setattr(remainder, "_ENTRIES_PER_TASK", 1)
    monkeypatch.setattr(remainder, "_ENTRIES_PER_COLUMN", 1)
    formula, data = ratings("slopes", 6000, 600, 300)
    fits = []
    for count, table in ((1, data), (3, data), (1, data.sample(frac=1, random_state=0))):
        with threadpool_limits(count):
            fits.append(mlm.lmer(formula, table, solver="iterative"))
    assert fits[0].llf == fits[1].llf == pytest.approx(fits[2].llf, abs=1e-6)
    assert_array_equal(fits[0].ranef_cov()["user"], fits[1].ranef_cov()["user"])
    assert_allclose(fits[0].ranef_cov()["user"], fits[2].ranef_cov()["user"], atol=1e-7)


def test_the_summary_names_the_solver_and_its_error():
    found, exact = both(*ratings())
    assert f"{found.numerical_error['criterion']:.2g} in the criterion" in str(found.summary())
    assert "solver" not in str(exact.summary())
    assert (found.numerical_error > 0).all()
    assert (exact.numerical_error == 0).all()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([(accuracy, "_MOST_SOLVES", 16), (accuracy, "_MOST_PRODUCTS", 0)], "could not reach"),
        ([(krylov, "MOST_ITERATIONS", 3)], "could not finish"),
    ],
)
def test_a_fit_that_misses_a_tolerance_says_so(monkeypatch, changes, words):
    monkeypatch.setattr(mixing, "LARGEST_CLUSTER", 1)
    for change in changes:
        monkeypatch.setattr(*change)
    with pytest.warns(UserWarning, match=words):
        fit = mlm.lmer(*ratings("chain"), solver="iterative")
    assert not fit.converged
    assert words in str(fit.summary())


@pytest.mark.parametrize(
    ("kind", "size", "solver"),
    [
        ("even", (12_000, 1500, 400), "direct"),
        ("even", (80_000, 8000, 5000), "iterative"),
        ("even", (40_000, 20_000, 18_000), "direct"),
        ("chain", (80_000, 8000, 5000), "direct"),
    ],
)
def test_the_pattern_chooses_the_solver(kind, size, solver):
    assert mlm.LinearMixedModel(*ratings(kind, *size)).prepared.problem.plan.name == solver


def test_a_factor_that_cannot_be_held_is_refused_before_any_ordering(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 1e8)
    monkeypatch.setattr(pattern, "eliminate", None)
    with pytest.raises(ValueError, match=r'GB is available.*solver="iterative"'):
        mlm.lmer(*ratings("even", 150_000, 8000, 6000), solver="direct")


@pytest.mark.parametrize("formula", ["y ~ (x | user)", "y ~ (1 | third) + (1 | item)"])
def test_without_crossed_factors_nothing_is_left_to_estimate(formula):
    found, exact = both(formula, ratings("nested")[1], reml=False)
    assert found.llf == pytest.approx(exact.llf, abs=1e-6)
    assert (found.numerical_error == 0).all()


def test_many_responses_are_each_the_single_fit(monkeypatch):
    monkeypatch.setattr(choice, "_SMALL_CORE", 0)
    monkeypatch.setattr(choice, "_ADVANTAGE", 0)
    formula, data = ratings("singletons", 3000, items=150)
    fit, many = mlm.lmer(formula, data), mlm.lmer_many(formula[1:], data, ["y"])
    assert fit.solver == "iterative"
    assert many.flags["llf"].item() == pytest.approx(fit.llf, abs=1e-6)


def test_an_interrupt_in_one_task_stops_the_rest():
    begun = []

    def task(number):
        begun.append(number)
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        time.sleep(0.001)

    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt), threadpool_limits(2), threads.single_threaded_blas():
        threads.run_tasks(task, 10_000)
    assert len(begun) < 10_000
    assert threading.active_count() == before


@pytest.mark.parametrize("bound", [10**6, 2**60])
def test_the_keys_of_many_edges_are_ranked_as_numpy_ranks_them(bound):
    keys = np.random.default_rng(0).integers(bound, size=500).repeat(2)[::-1]
    for found, expected in zip(
        rank_keys(keys, bound), np.unique(keys, return_inverse=True), strict=True
    ):
        assert_array_equal(found, expected)


def test_an_unknown_solver_is_refused():
    with pytest.raises(ValueError, match='solver must be "auto", "direct" or "iterative"'):
        mlm.lmer(*ratings(), solver="cg")


def test_clusters_that_a_factor_crosses_are_refused_with_a_remedy():
    fit = mlm.lmer(*ratings(rows=2000, users=300, items=50), solver="iterative")
    with pytest.raises(ValueError, match="Fit 'item' as a fixed effect"):
        fit.get_robustcov_results(groups="user")
