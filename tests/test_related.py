"""Related levels and multiple membership, against the dense algebra and against ordinary fits."""

import io
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from relatives import Gls, genomic, incidence, pedigree, records
from scipy import optimize, special

import mlmshrink as mlm
from mlmshrink.engine.related import spectrum

TABLE, A = pedigree()
G = genomic(A.index)
DATA = records(A)
MM = "mm(id, other, weights=[share, rest])"
SHARES = {"id": DATA["share"], "other": DATA["rest"]}
# The factor, what level_cov has for it, and its covariance.
KINDS = {
    "pedigree": ("id", mlm.Pedigree(TABLE), A),
    "singular": ("id", G.iloc[::-1], G),
    "members": (MM, None, None),
    "related members": (MM, mlm.Pedigree(TABLE), A),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def fitted(kind, terms="(1 + x | {}) + (1 | pen)", response="y", model=mlm.lmer, **options):
    factor, given, _ = KINDS[kind]
    level_cov = None if given is None else {factor: given}
    return model(f"{response} ~ x + {terms.format(factor)}", DATA, level_cov=level_cov, **options)


def dense(fit, kind, residual, scale=None, changes=None):
    factor, _, k = KINDS[kind]
    x, terms = np.column_stack([np.ones(len(DATA)), DATA["x"]]), []
    for name, effects in fit.ranef().items():
        levels, cov = effects.index, (changes or {}).get(name, fit.cov_re[name].to_numpy())
        own = np.eye(len(levels)) if k is None or name != factor else k.loc[levels, levels]
        rows = incidence(DATA, levels, SHARES if name == MM else {name: 1})
        terms.append((rows, np.asarray(own), x[:, : len(cov)], cov))
    return Gls(DATA["y"].to_numpy(), x, terms, (scale or fit.scale) * residual)


def require_optimum(fit, kind, residual):
    """The criterion is the dense one, and no small change of a variance lowers that."""
    best = dense(fit, kind, residual).reml
    assert_allclose(-2 * fit.llf, best, atol=1e-6)
    for step in (0.99, 1.01):
        assert dense(fit, kind, residual, fit.scale * step).reml > best - 1e-6
        for name, cov in fit.cov_re.items():
            for sizes in 1 + (step - 1) * np.eye(len(cov)):
                changed = {name: cov.to_numpy() * np.outer(sizes, sizes)}
                assert dense(fit, kind, residual, changes=changed).reml > best - 1e-6


@each_kind
@pytest.mark.parametrize("terms", ["(1 | {})", "(1 + x | {}) + (1 | pen)"])
@pytest.mark.usefixtures("known_variances")
def test_a_fit_is_that_of_the_dense_algebra(kind, terms):
    fit, factor = pickle.loads(pickle.dumps(fitted(kind, terms, weights="w"))), KINDS[kind][0]
    require_optimum(fit, kind, residual := np.diag(1 / DATA["w"]))
    twin, blups = dense(fit, kind, residual), fit.ranef()[factor]
    assert_allclose(fit.params, twin.beta, atol=1e-7)
    assert_allclose(fit.cov_params(), twin.cov, atol=1e-7)
    assert_allclose(blups.to_numpy().T.ravel(), twin.blups[: blups.size], atol=1e-6)
    conditional, prior = twin.conditional.diagonal()[: len(blups)], twin.g.diagonal()[: len(blups)]
    assert_allclose(fit.ranef_cov()[factor][:, 0, 0], conditional, atol=1e-6)
    table = fit.shrinkage(factor)
    assert_allclose(table["reliability"], 1 - conditional / prior, atol=1e-6)
    assert_allclose(table["shrunk"] - table["pooled"], blups["Intercept"], atol=1e-9)
    assert_allclose(fit.marginal_cov(slice(None)), twin.v, atol=1e-6)
    predicted = fit.get_prediction(DATA)
    assert_allclose(predicted.predicted_mean, twin.x @ twin.beta + twin.z @ twin.blups, atol=1e-6)
    assert_allclose(predicted.se_mean**2, twin.fitted_variances(), atol=1e-6)


@pytest.mark.parametrize("kind", ["pedigree", "singular"])
def test_levels_without_rows_are_predicted_and_the_others_have_their_own_mean(kind):
    fit = fitted(kind, "(1 | {})")
    table, left = fit.shrinkage("id"), DATA["y"] - fit.params["x"] * DATA["x"]
    assert set(table.index) == set(A.index)
    assert_allclose(table["unpooled"], left.groupby(DATA["id"]).mean().reindex(table.index), 1e-5)
    assert table.loc["a3", "n"] == 0
    assert table.loc["a3", "reliability"] > 0.01
    assert_allclose(fit.predict({"id": "a3", "x": 0}), table.loc["a3", "shrunk"])


@each_kind
@pytest.mark.parametrize("structure", [mlm.AR1, mlm.CompoundSymmetry])
def test_residual_structures(kind, structure):
    fit = fitted(kind, "(1 | {})", correlation=structure(time="t", within="pen"))
    lags = np.abs(np.subtract.outer(*[DATA["t"].to_numpy()] * 2))
    lags = lags if structure is mlm.AR1 else lags > 0
    same = np.equal.outer(*[DATA["pen"].to_numpy()] * 2)
    rho = fit.residual_params["rho"]
    require_optimum(fit, kind, same * rho**lags)
    for step in (-0.01, 0.01):
        assert dense(fit, kind, same * (rho + step) ** lags).reml > -2 * fit.llf
    assert fit.shrinkage(KINDS[kind][0])["se"].gt(0).all()


@each_kind
def test_laplace_is_that_of_the_dense_algebra(kind):
    fit = fitted(kind, "(1 | {}) + (1 | pen)", "count", mlm.glmer, family="poisson", nagq=1)
    y, names = DATA["count"].to_numpy(), list(fit.cov_re)

    def deviance(values):
        changes = {name: np.array([[sd**2]]) for name, sd in zip(names, values[2:], strict=True)}
        twin = dense(fit, kind, np.eye(len(y)), 1, changes)
        sizes, axes = np.linalg.eigh(twin.g)
        z, u = twin.z @ axes * np.sqrt(sizes.clip(0)), np.zeros(len(sizes))
        for _ in range(12):
            mean = np.exp(eta := twin.x @ values[:2] + z @ u)
            hessian = z.T * mean @ z + np.eye(len(u))
            u += np.linalg.solve(hessian, z.T @ (y - mean) - u) / (1 + 3 * (_ < 2))
        loglik = y @ eta - mean.sum() - special.gammaln(y + 1).sum()
        return u @ u - 2 * loglik + np.linalg.slogdet(hessian)[1]

    found = np.r_[fit.params, [cov.iloc[0, 0] ** 0.5 for cov in fit.cov_re.values()]]
    assert_allclose(-2 * fit.llf, deviance(found), atol=1e-5)
    assert np.abs(optimize.approx_fprime(found, deviance, 1e-6)).max() < 0.02


@pytest.mark.parametrize("model", [mlm.lmer, mlm.glmer])
def test_unrelated_levels_and_single_memberships_give_the_ordinary_fit(model):
    response, options = ("y", {}) if model is mlm.lmer else ("count", {"family": "poisson"})
    founders = mlm.Pedigree({"id": A.index, "sire": np.nan, "dam": np.nan})
    plain, *others = (
        model(f"{response} ~ x + (1 | {factor}) + (1 | pen)", DATA, level_cov=given, **options)
        for factor, given in [
            ("id", None),
            ("id", {"id": founders}),
            ("id", {"id": 9 * pd.DataFrame(np.eye(len(A)), A.index, A.index)}),
            ("mm(id, id)", None),
        ]
    )
    close = 1e-4 if model is mlm.lmer else 3e-2
    for fit in others:
        assert_allclose(fit.llf, plain.llf, atol=10 * close)
        assert_allclose(
            fit.coef_table()[["estimate", "se"]], plain.coef_table()[["estimate", "se"]], close
        )
        assert_allclose(fit.icc()["icc"], plain.icc()["icc"], 2 * close)


def test_a_pedigree_and_its_matrix_agree_on_everything():
    once = DATA.drop_duplicates("id")
    sparse, full = (
        mlm.lmer("y ~ x + (1 | id)", once, level_cov={"id": given})
        for given in (mlm.Pedigree(TABLE), A)
    )
    assert_allclose(mlm.Pedigree(TABLE).inbreeding[A.index], np.diag(A) - 1, atol=1e-12)
    assert_allclose(
        sparse.coef_table(ddf="kenward-roger"), full.coef_table(ddf="kenward-roger"), 1e-4
    )
    assert_allclose(sparse.shrinkage("id").iloc[:, :5], full.shrinkage("id").iloc[:, :5], atol=1e-5)
    variance, table = sparse.cov_re["id"].iloc[0, 0], sparse.icc(alpha=0.05).loc["id"]
    assert_allclose(table["icc"], variance / (variance + sparse.scale))
    assert 0 <= table["lower"] < table["icc"] < table["upper"] <= 1


def test_a_second_effect_on_the_same_column_is_unrelated():
    fit = fitted("pedigree", "(1 | {}) + (1 | C(id))")
    copied = mlm.lmer(
        "y ~ x + (1 | id) + (1 | pe)", DATA.assign(pe=DATA["id"]), level_cov={"id": A}
    )
    assert_allclose(fit.llf, copied.llf, atol=1e-6)
    table = fit.icc()
    assert_allclose(table["icc"], table["share"].cumsum())


@each_kind
def test_simulated_responses_have_the_models_covariance(kind):
    fit, chosen = fitted(kind), np.arange(0, 240, 6)
    wanted = fit.marginal_cov(chosen).to_numpy()
    errors = np.sqrt((np.outer(*[wanted.diagonal()] * 2) + wanted**2) / 4000)
    for drawn in (
        fit.simulate(4000, seed=1).iloc[chosen],
        fit.simulate(4000, seed=1, new=DATA.iloc[chosen]),
    ):
        assert np.abs((np.cov(drawn) - wanted) / errors).max() < 4.5


@each_kind
def test_many_responses_and_refits_are_single_fits(kind, monkeypatch):
    factor, given, _ = KINDS[kind]
    fit, calls, decompose = fitted(kind, "(1 | {})"), [], spectrum.Spectrum.of
    monkeypatch.setattr(spectrum.Spectrum, "of", lambda *a: calls.append(1) or decompose(*a))
    responses = fit.simulate(3, seed=2)
    many = mlm.lmer_many(
        f"~ x + (1 | {factor})",
        DATA,
        responses,
        level_cov=(given is not None and {factor: given}) or None,
    )
    assert len(calls) == (kind == "singular")
    alone = [fit.refit(responses[name]).icc()["icc"].iloc[0] for name in responses]
    assert_allclose(many.icc()["icc"], alone, atol=1e-4)


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("terms", ["(1 | id)", "(1 | id) + (1 | pen)"])
def test_responses_with_gaps_share_the_decomposition(terms, reml, monkeypatch):
    data, options = records(G), {"level_cov": {"id": G}, "weights": "w", "reml": reml}
    gaps = {"rows": data.index < 12, "levels": data["id"].isin(data["id"][:9])}
    responses = pd.DataFrame({name: data["y"].mask(gap) for name, gap in gaps.items()})
    alone = [mlm.lmer(f"y ~ x + {terms}", data[~gap], **options) for gap in gaps.values()]
    calls, decompose = [], spectrum.Spectrum.of
    monkeypatch.setattr(spectrum.Spectrum, "of", lambda *a: calls.append(1) or decompose(*a))
    many = mlm.lmer_many(f"~ x + {terms}", data, responses, **options)
    assert len(calls) == 1
    assert_allclose(many.flags["llf"], [fit.llf for fit in alone], atol=1e-7)
    for table in ("icc", "coef_table"):
        wanted = pd.concat(getattr(fit, table)() for fit in alone)
        assert_allclose(getattr(many, table)()[list(wanted)], wanted, 1e-3, 1e-6)


def test_a_few_levels_with_a_larger_residual_variance_agree_with_the_pedigree():
    data = DATA.assign(few=DATA["id"].isin(DATA["id"][:9]))
    data["y"] += 3 * data["few"] * np.random.default_rng(0).normal(size=len(data))
    sparse, full = (
        mlm.lmer("y ~ x + (1 | id)", data, level_cov={"id": given}, variance_by="few")
        for given in (mlm.Pedigree(TABLE), A)
    )
    assert_allclose(sparse.shrinkage("id").iloc[:, :5], full.shrinkage("id").iloc[:, :5], atol=1e-4)


def test_two_memberships_are_not_one_grouping():
    fit = mlm.lmer("y ~ x + (1 | mm(id, other)) + (1 | mm(pen, t))", DATA)
    assert fit.model.prepared.design.same_levels(0) == [0]


@each_kind
def test_the_posterior_and_the_bootstrap_are_near_the_fit(kind):
    fit, factor = fitted(kind, "(1 | {})"), KINDS[kind][0]
    table, posterior = fit.shrinkage(factor), fit.sample(2000, seed=1)
    drawn = posterior.shrinkage(factor)
    assert (np.abs(drawn["shrunk"] - table["shrunk"]) < 0.35 * table["se"]).all()
    assert_allclose(drawn["se"], table["se"], 0.15)
    assert_allclose(drawn["reliability"], table["reliability"], atol=0.06)
    assert_allclose(fit.bootstrap(100, seed=1).draws["x"].std(), fit.bse["x"], 0.25)


def test_memberships_may_be_missing_repeated_or_new():
    data = DATA.assign(id=DATA["id"].mask(DATA.index < 3), third=DATA["id"].shift(1))
    data.loc[0, "third"] = None
    fit = mlm.lmer("y ~ x + (1 | mm(id, other, third))", data)
    assert fit.nobs == len(data) - 1
    effects = next(iter(fit.ranef().values()))["Intercept"]
    new = {
        "id": ["a20", "a20", "a20"],
        "other": ["a20", None, "new"],
        "third": ["a30", "a30", None],
    }
    wanted = [
        (2 * effects["a20"] + effects["a30"]) / 3,
        effects[["a20", "a30"]].mean(),
        effects["a20"] / 2,
    ]
    assert_allclose(fit.predict(new | {"x": 0}) - fit.params["Intercept"], wanted)


def test_a_pedigree_reads_numbers_with_gaps_or_zeros_and_selfing():
    gaps = {"id": [3, 4, 5], "sire": [1, 3, 4], "dam": [np.nan, 3, 4]}
    for table in (gaps, gaps | {"dam": [0, 3, 4]}):
        assert mlm.Pedigree(table).inbreeding.to_dict() == {1: 0, 3: 0, 4: 0.5, 5: 0.75}


@pytest.mark.parametrize("code", [None, 0, -9, "0", "", " ", ".", "nan", "Unknown"])
@pytest.mark.parametrize("prefix", ["a", ""])
def test_any_code_for_an_unknown_parent_gives_the_same_pedigree(code, prefix):
    names = {name: f"a{i}" if prefix else i + 1 for i, name in enumerate(A.index)}
    table = {column: [names.get(name, code) for name in TABLE[column]] for column in TABLE}
    read = pd.read_csv(io.StringIO(pd.DataFrame(table).to_csv()))
    for given in (pd.DataFrame(table), read):
        inbreeding = mlm.Pedigree(given).inbreeding
        assert len(inbreeding) == len(A)
        assert_allclose(inbreeding[list(names.values())], np.diag(A) - 1, atol=1e-12)


def test_a_selfed_founder_that_may_be_a_code_is_questioned():
    table = {"id": [1, 2, 3], "sire": [999, 999, 1], "dam": [999, 999, 2]}
    with pytest.warns(UserWarning, match="999 as a selfed founder"):
        mlm.Pedigree(table)
    assert mlm.Pedigree(table, selfing=True).inbreeding[1] == 0.5


@pytest.mark.parametrize("decimals", [4, 6])
def test_a_singular_matrix_may_have_been_rounded(decimals):
    k = genomic(A.index, markers=31)
    exact, rounded = (
        mlm.lmer("y ~ x + (1 | id)", records(k), level_cov={"id": given}).shrinkage("id")
        for given in (k, k.round(decimals))
    )
    assert_allclose(rounded, exact, atol=3e-3)


def test_a_heavy_row_hides_no_indefinite_matrix():
    k, heavy = changed(A, 3, ("a20", "a30"), ("a30", "a20")), np.r_[1e7, np.ones(len(DATA) - 1)]
    with pytest.raises(ValueError, match="not positive semidefinite"):
        mlm.lmer("y ~ x + (1 | id)", DATA, weights=heavy, level_cov={"id": k})


def test_a_dispersion_beside_one_row_for_each_animal_costs_its_df():
    given = "y ~ x + (1 | id)", DATA.drop_duplicates("id")
    linear = mlm.lmer(*given, level_cov={"id": A})
    other = mlm.glmer(*given, level_cov={"id": A}, family="gaussian")
    assert_allclose(other.coef_table()["df"], linear.coef_table()["df"], 0.05)


@each_kind
def test_a_posteriors_new_effects_keep_the_covariance_between_rows(kind):
    fit, rows = fitted(kind, "(1 | {})"), DATA.iloc[:40]
    posterior, wanted = fit.sample(3000, seed=1), fit.marginal_cov(slice(40)).to_numpy()
    errors = np.sqrt((np.outer(*[wanted.diagonal()] * 2) + wanted**2) / 3000)
    for new in (None, rows):
        drawn = posterior.simulate(3000, new, random=False, seed=1).iloc[:40]
        assert np.abs((np.cov(drawn) - 1.02 * wanted) / errors).max() < 6
    alone = posterior.simulate(3000, rows[["x"]], random=False, seed=1)
    assert_allclose(alone.var(axis=1).mean(), wanted.diagonal().mean(), 0.12)


def test_the_means_of_related_levels_are_over_their_own_rows():
    founders = mlm.Pedigree({"id": A.index, "sire": np.nan, "dam": np.nan})
    plain, fit = (
        mlm.glmer("count ~ x + (1 | id) + (1 | pen)", DATA, family="poisson", nagq=1, level_cov=k)
        for k in (None, {"id": founders})
    )
    table, wanted = (each.shrinkage("id", which="mean") for each in (fit, plain))
    assert_allclose(table.loc[wanted.index], wanted, 0.02, 1e-4)
    drawn = fit.sample(1200, seed=1).shrinkage("id", which="mean")
    for each in (table, drawn):
        assert each.drop(wanted.index).drop(columns="n").isna().all(axis=None)
    assert drawn["shrunk"].corr(table["shrunk"]) > 0.99


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("abc bca ...", "loop: each of 'a', 'b', 'c'"),
        ("ab a. ..", "loop: each of 'a' is"),
        ("aab ... ...", "several rows for 'a'"),
        ("cd ab ba", "'a', 'b' in both 'sire' and 'dam'"),
    ],
)
def test_a_faulty_pedigree_is_named(columns, message):
    with pytest.raises(ValueError, match=message):
        mlm.Pedigree(dict(zip(["id", "sire", "dam"], map(list, columns.split()), strict=True)))


def changed(matrix, value, *places):
    matrix = matrix.copy()
    for place in places:
        matrix.loc[place] = value
    return matrix


@pytest.mark.parametrize(
    ("level_cov", "message"),
    [
        ({"id": A.drop(index="a20", columns="a20")}, "lacks 1 of the levels in the data: 'a20'"),
        ({"id": A.drop(columns="a20")}, "only one of them has 'a20'"),
        ({"id": changed(A, 0.9, ("a20", "a30"))}, "not symmetric: between 'a20', 'a30'"),
        ({"id": changed(A, 3, ("a20", "a30"), ("a30", "a20"))}, "not positive semidefinite"),
        ({"id": changed(A, 3, ("a2", "a30"), ("a30", "a2"))}, "not positive semidefinite"),
        ({"id": changed(A, np.nan, ("a20", "a20"))}, "missing or infinite for 'a20'"),
        ({"id": A.rename(index={"a1": "a2"})}, "'a2' more than once"),
        ({"id": A.to_numpy()}, "must be a Pedigree, or a pandas DataFrame"),
        ({"animal": A}, "'animal', which is no grouping factor"),
        (A, "must be a dict"),
    ],
)
def test_a_faulty_matrix_is_named(level_cov, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mlm.lmer("y ~ x + (1 | id)", DATA, level_cov=level_cov)


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        ("mm(id)", "two or more columns"),
        ("mm(id, others)", "no column 'others'"),
        ("mm(id, pen)", "labels of one type"),
        ("mm(id, other, weights=[share])", "one weight for each"),
        ("mm(id, other, weights=[share, x])", "weights 'x' of"),
        ("mm(id, other):pen", "cannot be combined"),
    ],
)
def test_a_faulty_membership_is_named(factor, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        mlm.lmer(f"y ~ x + (1 | {factor})", DATA)


def test_what_needs_independent_groups_is_refused():
    identity = pd.DataFrame(np.eye(len(A)), A.index, A.index)
    with pytest.raises(ValueError, match="cannot identify"):
        mlm.lmer("y ~ x + (1 | id)", DATA.drop_duplicates("id"), level_cov={"id": identity})
    with pytest.raises(ValueError, match="takes no level_cov"):
        fitted("pedigree", solver="iterative")
    with pytest.raises(ValueError, match="needs independent groups"):
        fitted("pedigree", "(1 | {})", "count", mlm.glmer, family="poisson", nagq=7)
    with pytest.raises(ValueError, match="needs independent groups"):
        fitted("pedigree", "(1 | {})").get_robustcov_results()
    with pytest.raises(ValueError, match="a row has several"):
        fitted("members").influence(MM)
    with pytest.raises(ValueError, match="cannot add or remove levels"):
        mlm.power(fitted("members"), groups={"pen": 20})


@pytest.mark.parametrize("kind", ["pedigree", "singular", "members"])
def test_the_default_likelihood_is_that_of_importance_sampling(kind):
    y = DATA["count"].gt(0).to_numpy() * 1.0
    fit = fitted(kind, "(1 | {})", "I(count > 0)", mlm.glmer, family="binomial")
    twin = dense(fit, kind, np.eye(len(y)), 1)
    sizes, axes = np.linalg.eigh(twin.g)
    z, u, base = twin.z @ axes * np.sqrt(sizes.clip(0)), 0 * sizes, twin.x @ fit.params.to_numpy()
    for _ in range(10):
        mean = special.expit(base + z @ u)
        hessian = z.T * (mean * (1 - mean)) @ z + np.eye(len(u))
        u += np.linalg.solve(hessian, z.T @ (y - mean) - u)
    normal, root = (
        np.random.default_rng(0).normal(size=(20000, len(u))),
        np.linalg.cholesky(hessian),
    )
    draws = u + normal @ np.linalg.inv(root)
    logs = special.log_expit((base + draws @ z.T) * (2 * y - 1)).sum(axis=1)
    logs += (normal**2 - draws**2).sum(axis=1) / 2 - np.log(root.diagonal()).sum()
    assert_allclose(fit.llf, special.logsumexp(logs) - np.log(len(logs)), atol=0.05)


@pytest.mark.parametrize("kind", ["pedigree", "members"])
def test_the_generalized_posterior_is_near_the_fit(kind):
    fit = fitted(kind, "(1 | {})", "count", mlm.glmer, family="poisson")
    posterior, table = fit.sample(600, seed=1), fit.shrinkage(KINDS[kind][0])
    drawn = posterior.shrinkage(KINDS[kind][0])
    assert (np.abs(drawn["shrunk"] - table["shrunk"]) < 0.5 * table["se"]).all()
    assert_allclose(drawn["se"], table["se"], 0.2)
    assert np.corrcoef(posterior.simulate(400, seed=1).mean(axis=1), fit.fittedvalues)[0, 1] > 0.95
    assert 0.25 < fit.quantile_residuals(seed=1).std() < 0.33


@pytest.mark.parametrize("kind", ["pedigree", "members"])
def test_heavy_tails_on_normal_data_shrink_as_the_linear_model_does(kind):
    linear = fitted(kind, "(1 | {})", reml=False).shrinkage(KINDS[kind][0])
    table = fitted(kind, "(1 | {})", model=mlm.glmer, family="student_t").shrinkage(KINDS[kind][0])
    assert (np.abs(table["shrunk"] - linear["shrunk"]) < 0.5 * linear["se"]).all()
    assert_allclose(table["se"], linear["se"], 0.25)


def test_only_the_same_relation_is_nested():
    small, large = fitted("pedigree", "(1 | {})"), fitted("pedigree", "(1 | {}) + (1 | pen)")
    assert mlm.compare(small, large)["p"].iloc[1] < 0.05
    symmetric = mlm.lmer("y ~ x + (1 | pen)", DATA, correlation=mlm.CompoundSymmetry(within="id"))
    for other in (symmetric, fitted("singular", "(1 | {}) + (1 | pen)")):
        assert mlm.compare(small, other)["test"].iloc[1] == "not nested"
    assert "76 of the 90 have rows" in str(small.summary())


def test_memberships_are_predicted_from_partitions():
    dask = pytest.importorskip("dask.dataframe")
    fit = fitted("members")
    assert_allclose(fit.predict(dask.from_pandas(DATA, 2)).compute(), fit.fittedvalues)
