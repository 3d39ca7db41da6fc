import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal
from scipy import optimize, special, stats
from statsmodels.stats.meta_analysis import combine_effects

import mlmshrink as mlm
from mlmshrink.bayes import beta_binomial, normal_normal

METHODS = pytest.mark.parametrize("method", ["ml", "moments"])
Y, SE = np.array([1, 5, -2, 8.0, 3]), np.array([1, 2, 1.5, 3, 0.5])
RATES, MEANS = {"k": [1, 2], "n": [5, 6]}, {"mean": [1, 2], "sigma": 1}


def counts(seed, groups, a, b, most=60):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, most, groups)
    return rng.binomial(n, rng.beta(a, b, groups)), n


def assert_matches_grid(result, x, density):
    mass = density / density.sum()
    mean, row = mass @ x, result.summary(0.1).iloc[0]
    assert_allclose(row[["shrunk", "se"]], [mean, np.sqrt(mass @ (x - mean) ** 2)], rtol=1e-6)
    assert_allclose(row[["lower", "upper"]], np.interp([0.05, 0.95], mass.cumsum(), x), rtol=1e-4)
    blend = result.reliability * result.mle + (1 - result.reliability) * result.prior.mean()
    assert_allclose([result.posterior.mean(), blend], mean)


def test_posteriors_are_prior_times_likelihood():
    x = np.linspace(0, 1, 200_001)
    density = stats.beta.pdf(x, 3, 5) * stats.binom.pmf(7, 9, x)
    assert_matches_grid(beta_binomial(7, 9, alpha=3, beta=5), x, density)
    x = np.linspace(70, 120, 200_001)
    result = normal_normal(mean=100, n=16, sigma=12, prior_mean=90, prior_sd=2)
    assert_matches_grid(result, x, stats.norm.pdf(x, 90, 2) * stats.norm.pdf(100, x, 3))
    assert np.ndim(result.mle) == np.ndim(result.posterior.mean()) == 0


def test_intervals_of_large_counts_are_scipys():
    result = beta_binomial([9990, 10_010, 10_010, 3e8], [2e4, 3e4, 1e7, 1e9], alpha=1, beta=1)
    table = result.summary()
    errors = (table[["lower", "upper"]].T - np.array(result.posterior.interval(0.95))) / table["se"]
    assert np.abs(errors.to_numpy()).max() < 1e-6


def unequal_means(seed):
    """A few means of very unequal precision, whose likelihood often has two peaks."""
    rng = np.random.default_rng(seed)
    se = 10 ** rng.uniform(-3, 1, rng.integers(2, 12))
    return rng.normal(0, se) + rng.standard_t(1, len(se)) * 10 ** rng.uniform(-3, 0), se


@pytest.mark.parametrize("seed", [*range(30), 238])
def test_normal_prior_is_the_highest_point_of_a_grid(seed):
    y, se = unequal_means(seed)
    sd = np.hypot(np.geomspace(1e-7, 1e4, 4000)[:, None], se)
    best_mean = np.average(y + 0 * sd, 1, sd**-2.0, keepdims=True)
    for given, centre in ((None, best_mean), (0.1, 0.1)):
        prior = normal_normal(mean=y, sigma=se, prior_mean=given).prior
        reached = stats.norm.logpdf(y, prior.mean(), np.hypot(prior.std(), se)).sum()
        assert reached > stats.norm.logpdf(y, centre, sd).sum(1).max() - 1e-6


def test_lmer_finds_a_peak_between_its_starts():
    y, se = unequal_means(238)
    data = {"y": y, "g": np.arange(len(y))}
    fit = mlm.lmer("y ~ 1 + (1 | g)", data, weights=se**-2, scale=1, reml=False)
    expected = normal_normal(mean=y, sigma=se).prior.var()
    assert fit.cov_re["g"].iloc[0, 0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("tau", [0, 2])
def test_normal_summary_is_the_mixed_models_shrinkage(tau):
    rng = np.random.default_rng(1)
    se = rng.uniform(0.5, 3, 30)
    data = pd.DataFrame({"y": 5 + rng.normal(0, np.hypot(tau, se / 2)), "g": range(30)})
    fit = mlm.lmer("y ~ 1 + (1 | g)", data, weights=se**-2, scale=1, reml=False)
    result = normal_normal(mean=data.set_index("g")["y"], sigma=se)
    ours, theirs = result.summary(), fit.shrinkage("g")
    assert_allclose(ours.loc[:, :"reliability"], theirs.loc[:, :"reliability"], atol=1e-4)
    assert_allclose(ours["se"], theirs["se"], rtol=0.1)
    assert result.singular == fit.singular == (tau == 0)


def test_normal_moments_are_dersimonian_and_lairds():
    theirs = combine_effects(Y, SE**2, method_re="dl")
    for options in ({"method": "moments"}, {"prior_sd": theirs.tau2**0.5}):
        prior = normal_normal(mean=Y, sigma=SE, **options).prior
        assert_allclose(prior.stats(), [theirs.mean_effect_re, theirs.tau2])


@METHODS
@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-200), (0, 1e200), (1e9, 1)])
def test_units_drop_out(method, origin, unit):
    plain = normal_normal(mean=Y, sigma=SE, method=method).summary()
    wild = normal_normal(mean=origin + unit * Y, sigma=unit * SE, method=method).summary()
    assert_allclose((wild["shrunk"] - origin) / unit, plain["shrunk"], atol=1e-6)
    assert_allclose(wild["se"] / unit, plain["se"])


PRIORS = [(40, 4, 9), (40, 0.1, 0.2), (200, 0.5, 300, 500), (100, 900, 900, 5000), (60, 1, 1, 3)]
# Large groups that agree and small ones that do not: each kind has a peak.
TWO_PEAKS = [([500, 501, 499, 0, n, 0, n], [1000] * 3 + [n] * 4) for n in (5, 9)]


@pytest.mark.parametrize(("k", "n"), [counts(0, *prior) for prior in PRIORS] + TWO_PEAKS)
def test_beta_prior_is_the_best_of_many_searches(k, n):
    def cost(log_shapes):
        return -stats.betabinom.logpmf(k, n, *np.exp(log_shapes)).sum()

    options = {"method": "Nelder-Mead", "bounds": [(-9, 14)] * 2}
    searches = [optimize.minimize(cost, [start] * 2, **options).fun for start in (-2, 2, 9)]
    result = beta_binomial(k, n)
    pooled = -stats.binom.logpmf(k, n, result.prior.mean()).sum()
    assert (pooled if result.singular else cost(np.log(result.prior.args))) < min(searches) + 1e-6


@METHODS
@pytest.mark.parametrize("sd", [2e-5, 1e-3])
def test_a_billion_trials_behave_as_normal_means(method, sd):
    rng = np.random.default_rng(0)
    k = rng.binomial(10**9, rng.normal(0.5, sd, 50))
    normal = normal_normal(mean=k / 1e9, sigma=0.5, n=1e9, method=method).summary()
    assert_frame_equal(beta_binomial(k, 10**9, method=method).summary(), normal, rtol=1e-4, atol=0)


@METHODS
def test_many_groups_recover_the_prior_and_cover(method):
    rng = np.random.default_rng(0)
    rates, n = rng.beta(0.7, 2, 200_000), rng.integers(0, 30, 200_000)
    result = beta_binomial(rng.binomial(n, rates), n, method=method)
    assert_allclose(result.prior.args, [0.7, 2], rtol=0.02)
    table = result.summary()
    assert_allclose(((table["lower"] < rates) & (rates < table["upper"])).mean(), 0.95, atol=0.003)


@pytest.mark.parametrize(
    ("k", "n"), [counts(5, 6, 20, 30, 200), (np.repeat([0, 1, 2], [14, 21, 15]), np.full(50, 2))]
)
def test_an_estimated_beta_priors_error_is_that_of_a_grid_over_both_parameters(k, n):
    result = beta_binomial(k, n)
    size, mean = sum(result.prior.args), result.prior.mean()
    assert_allclose(result.posterior.mean(), (size * mean + k) / (size + n))

    mean, sd = (v.reshape(-1, 1) for v in np.meshgrid(*np.linspace([0.002] * 2, [0.998, 3], 250).T))
    a, b = mean / sd**2, (1 - mean) / sd**2
    prior = stats.beta.logpdf(mean, 0.5, 0.5) + np.log(sd) / 2 - 2.25 * np.log1p(sd**2 / 3)
    weights = special.softmax(stats.betabinom.logpmf(k, n, a, b).sum(axis=1) + prior[:, 0])
    each, table = stats.beta(a + k, b + n - k), result.summary()
    errors = weights @ (each.var() + (each.mean() - result.posterior.mean()) ** 2)
    assert_allclose(table["se"], errors**0.5, rtol=0.03)
    tails = [weights @ each.cdf(table["lower"]), weights @ each.sf(table["upper"])]
    assert_allclose(tails, 0.025, atol=0.004)


@pytest.mark.parametrize("prior_mean", [None, 0])
def test_an_estimated_normal_priors_error_is_that_of_a_grid(prior_mean):
    y, se = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    result = normal_normal(mean=y, sigma=se, prior_mean=prior_mean)
    mu, tau = np.meshgrid(
        np.linspace(-60, 80, 281) * (prior_mean is None), np.arange(0.05, 150, 0.1)
    )
    mu, tau, total = mu.reshape(-1, 1), tau.reshape(-1, 1), result.prior.var() + np.median(se) ** 2
    prior = np.log(tau) / 2 - 2.25 * np.log1p(tau**2 / 3 / total)
    weights = special.softmax(stats.norm.logpdf(y, mu, np.hypot(tau, se)).sum(axis=1) + prior[:, 0])
    share = tau**2 / (tau**2 + se**2)
    errors = weights @ (share * se**2 + (mu + share * (y - mu) - result.posterior.mean()) ** 2)
    assert_allclose(result.posterior.std(), errors**0.5, rtol=0.005)


@METHODS
def test_complete_pooling_leaves_room_for_the_groups_to_differ(method):
    result = beta_binomial([3, 6, 30, 0], [10, 20, 100, 0], method=method)
    assert result.singular
    assert not result.reliability.any()
    widths = np.diff(result.summary()[["lower", "upper"]])[[2, 1, 0, 3], 0]
    assert (np.diff([np.ptp(stats.beta.interval(0.95, 39, 91)), *widths]) > 0).all()
    assert_allclose(result.prior.interval(0.95), 0.3, atol=1e-4)


@METHODS
def test_groups_that_are_all_or_nothing_keep_an_interval(method):
    with pytest.warns(UserWarning, match="No group has both"):
        table = beta_binomial([0, 2, 0, 0], [2, 2, 1, 0], method=method).summary()
    assert table["shrunk"].between(0.02, 0.98).all()
    assert (table["upper"] - table["lower"] > 0.4).all()


@pytest.mark.parametrize("n", [10**4 + 90, 10**9, 10**14])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_parameter_of_exactly_a_thousand(n, mirrored):
    result = beta_binomial(n - 999 if mirrored else 999, n, alpha=1, beta=1)
    for ends in (result.summary()[["lower", "upper"]].iloc[0], result.posterior.interval(0.95)):
        reached = (np.array(ends) - result.posterior.mean()) / result.posterior.std()
        assert_allclose(reached, [-1.96, 1.96], atol=0.04)


@METHODS
@pytest.mark.parametrize(
    ("k", "n", "message", "shrunk"),
    [
        ([0, 0], [4, 5], "No trial", 0.05),
        ([4, 5], [4, 5], "Every trial", 0.95),
        ([0, 1, 1, 1], 1, "Single trials", 0.75),
    ],
)
def test_counts_that_cannot_show_a_spread(method, k, n, message, shrunk):
    with pytest.warns(UserWarning, match=message):
        table = beta_binomial(k, n, method=method).summary()
    assert_allclose(table["shrunk"], shrunk, atol=1e-7)
    assert np.isfinite(table.drop(columns="unpooled")).all(axis=None)


@pytest.mark.parametrize(("groups", "n"), [(6, 6), (20, 2), (6, 20)])
def test_groups_without_a_success_have_at_least_the_pooled_rates_limit(groups, n):
    with pytest.warns(UserWarning, match="trial is a success"):
        none, every = (beta_binomial([k] * groups, n).summary() for k in (0, n))
    assert (none["upper"] > 0.9 * stats.beta.isf(0.025, 0.5, groups * n + 0.5)).all()
    assert_allclose(every["lower"], 1 - none["upper"])


@pytest.mark.parametrize("column", [list, pl.Series, lambda v: pd.Series(v, dtype="Int64")])
def test_groups_without_data_get_the_prior(column):
    k, n = [1, 18, 7, None, 3, 0], [20, 20, 20, 9, None, 0]
    for model in (beta_binomial, lambda k, n: normal_normal(mean=k, n=n, sigma=4)):
        table = model(column(k), column(n)).summary()
        assert_frame_equal(table[:3], model(k[:3], n[:3]).summary())
        assert_allclose(table[3:][["n", "unpooled", "reliability"]], [[0, np.nan, 0]] * 3)
        assert_allclose(table["shrunk"][3:], table["pooled"][3:])


def test_series_are_matched_by_label_and_left_alone():
    k = pd.Series([1.0, 18, 7], pd.Index(list("cab"), name="site"))
    n = pd.Series([10.0, 20, 30], k.index)
    result = beta_binomial(k, n.sort_index(), alpha=n[::-1], beta=2)
    assert_series_equal(result.mle, (k / n).rename("mle"))
    assert_series_equal(result.summary()["shrunk"], ((n + k) / (2 * n + 2)).rename("shrunk"))
    before = result.summary()
    assert k.tolist() == [1, 18, 7]
    k[:], result.mle[:], result.posterior.args[0][:] = 0, 0, 1
    assert_frame_equal(pickle.loads(pickle.dumps(result)).summary(), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (RATES | {"k": [1, 7]}, "k must be at most n, but is 7 in group 1"),
        (RATES | {"k": [0.2, 0.3]}, "k must be a whole number.* and 1 more"),
        (RATES | {"n": -1}, "n must be from 0"),
        (RATES | {"n": np.inf}, "n must be finite"),
        (RATES | {"n": [5]}, "k has 2, n has 1"),
        (RATES | {"k": "wins"}, "k must hold numbers, not values such as 'wins'"),
        (RATES | {"k": np.ones((2, 1))}, "k has the shape"),
        (RATES | {"k": {"a": 1}}, "k must be a number, a list"),
        (RATES | {"k": 1j}, "k must hold numbers"),
        (RATES | {"alpha": 0.05}, "beta is missing"),
        (RATES | {"alpha": 0, "beta": 1}, "alpha must be positive"),
        (RATES | {"alpha": 1, "beta": [1, None]}, "beta must be a number"),
        (RATES | {"method": "reml"}, "method must be"),
        ({"k": [], "n": []}, "k is empty"),
        ({"k": 1, "n": 2}, "at least two groups.*Give alpha and beta"),
        ({"k": pd.Series([1, 2]), "n": pd.Series([5, 6], [1, 2])}, "n cannot.*different labels"),
        ({"k": pd.Series(1, [0, 0, 1]), "n": pd.Series(5, [0, 1, 0])}, "repeated labels"),
        (MEANS | {"sigma": [1, 0]}, "sigma must be positive"),
        (MEANS | {"sigma": None}, "sigma is needed"),
        (MEANS | {"sigma": [1e-90, 1]}, "same units"),
        (MEANS | {"n": -2}, "n must be zero or more"),
        (MEANS | {"prior_sd": 0}, "prior_sd must be positive"),
        (MEANS | {"mean": [1, None]}, "Give prior_mean and prior_sd"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        (beta_binomial if "k" in arguments else normal_normal)(**arguments)


def test_the_plot_of_one_group_draws_the_three_densities():
    fig = beta_binomial(7, 9, alpha=3, beta=5).plot()
    shapes = {"Prior": (3, 5), "Likelihood": (8, 3), "Posterior": (10, 7)}
    assert [line.get_label() for line in fig.axes[0].lines] == list(shapes)
    for line in fig.axes[0].lines:
        x, y = line.get_data()
        assert_allclose(y, stats.beta.pdf(x, *shapes[line.get_label()]))


@pytest.mark.parametrize("chosen", [None, "$x_$0", ["$x_$3", "$x_$1"]])
@pytest.mark.parametrize("pooled", [False, True])
def test_plots_stay_small_and_keep_labels_as_text(chosen, pooled):
    k, n = counts(0, 3000, 0.4, 0.6)
    k = pd.Series(n // 2 if pooled else k, [f"$x_${i}" for i in range(3000)]).rename_axis("$g_$")
    result, fig = beta_binomial(k, n), Figure()
    ax = fig.subfigures(1, 2)[0].add_subplot()
    assert result.plot(chosen, ax=ax) is fig
    fig.savefig(io.BytesIO(), dpi=30)
    assert len(ax.get_children()) < 30
    if isinstance(chosen, list):
        assert [label.get_text() for label in ax.get_yticklabels()] == chosen
    with pytest.raises(ValueError, match=r"groups must be labels.* not 'absent'"):
        result.plot("absent")


def test_results_are_read_only():
    with pytest.raises(AttributeError, match="Call the function again"):
        beta_binomial(3, 10, alpha=1, beta=1).prior = stats.beta(5, 5)
