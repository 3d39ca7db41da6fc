"""Fits from partitions, on a real cluster, against the same rows in memory."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from designs import crossed
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import mlmshrink as mlm


def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    # The scheduler listens for HTTP even without a dashboard, by default on a fixed port.
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=2, threads_per_worker=1, scheduler_port=0, **options)


@pytest.fixture(scope="module")
def client():
    with cluster() as own, Client(own, set_as_default=False) as connected:
        yield connected


@pytest.fixture(autouse=True)
def in_this_process():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def table():
    """Sorted so that partitions lack levels, with a stretch of rows that are all incomplete."""
    data = crossed(0, 900, (60, 8)).sort_values(["f", "b"], ascending=False, ignore_index=True)
    data.loc[300:420, "x"], data.loc[::50, "w"] = np.nan, 0
    order = pd.CategoricalDtype(["top", "unused", "lo", "mid"])
    return data.assign(
        name="id" + data["a"].astype(str), kind=data["f"].astype(order), year=2000 + data["z"]
    )


def split(table, cuts=(0, 0, 130, 300, 400, 400, 401, 650, 900)):
    parts = [table[first:last] for first, last in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    return dd.from_map(lambda number: parts[number], range(len(parts)), meta=table[:0])


def assert_same(fit, expected):
    assert fit.llf == pytest.approx(expected.llf, abs=1e-6)
    tables = [(fit.coef_table(), expected.coef_table()), (fit.icc(), expected.icc())]
    for ours, theirs in [
        *tables,
        *zip(fit.ranef().values(), expected.ranef().values(), strict=True),
    ]:
        assert ours.index.tolist() == theirs.index.tolist()
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x * f + (x | name) + (1 | b)",
        "y ~ kind + x + offset(z) + (1 | b / a)",
        "y ~ C(f, Sum) + C(b) + I(z > 0) + (1 | a) + (0 + x | f)",
        "log(y + 20) ~ poly(x, 3) + center(z) + I(scale(center(w) ** 2)) + (1 | a)",
        "y ~ bs(x, 4) + cr(z, 3, constraints='center') + (1 | a)",
        "y ~ bs(x=x, df=4) + scale(x=z) + (1 | a)",
        "y ~ x + year + I(year**2) + (year | a)",
    ],
)
def test_partitions_give_the_fit_in_memory(table, formula):
    fit, expected = (mlm.lmer(formula, data, weights="w") for data in (split(table), table))
    assert_same(fit, expected)
    for name, values in expected._fit.design.typical.items():
        assert fit._fit.design.typical[name].tolist() == pytest.approx(values.tolist())
    pd.testing.assert_series_equal(fit.resid_scaled.compute(), expected.resid_scaled, atol=1e-6)


def test_parquet_on_a_cluster(client, table, tmp_path):
    split(table).to_parquet(tmp_path)
    formula = "y ~ scale(x) + f + (x | name) + (1 | b)"
    expected = mlm.lmer(formula, table)
    with dask.config.set(scheduler=client):
        lazy = dd.read_parquet(tmp_path)
        fit = mlm.lmer(formula, lazy)
        assert_same(fit, expected)
        assert isinstance(fit.fittedvalues, dd.Series)
        np.testing.assert_allclose(fit.fittedvalues.compute(), expected.fittedvalues, atol=1e-6)
        np.testing.assert_allclose(
            fit.predict(lazy, "b").compute(), expected.predict(table, "b"), atol=1e-6
        )


def test_what_needs_only_cross_products_works(table):
    fit, expected = (
        mlm.lmer("y ~ x + f + (1 | a)", data, weights="w") for data in (split(table), table)
    )
    loaded = pickle.loads(pickle.dumps(fit))
    calls = [
        lambda own: own.anova(ddf="kenward-roger"),
        lambda own: own.marginal_means("f"),
        lambda own: own.shrinkage("a"),
        lambda own: own.profile("sigma").conf_int(),
        lambda own: own.sample(20, seed=1).draws,
        lambda own: own.get_prediction(table[:9]).summary_frame(),
    ]
    for call in calls:
        np.testing.assert_allclose(call(loaded), call(expected), rtol=1e-4)
    assert "121 with missing values, 15 with a weight of zero" in str(fit.summary())
    for call in (fit.bootstrap, fit.leverage, fit.plot_diagnostics, fit.get_prediction):
        with pytest.raises(ValueError, match="never collected"):
            call()


def stop_once(partition, folder):
    """The worker that reads one partition for the second time, in the last pass, ends at once."""
    if len(partition) == 249:
        Path(folder, f"{time.time_ns()}").touch()
        if len(list(Path(folder).iterdir())) == 2:
            os._exit(1)
    return partition


def test_losing_a_worker_changes_nothing(table, tmp_path):
    lazy = split(table).map_partitions(stop_once, str(tmp_path), meta=table[:0])
    formula = "y ~ x + f + (x | a) + (1 | b)"
    # As the default, since a client object in Dask's config stops a worker from being replaced.
    with cluster() as own, Client(own) as connected:
        fit = mlm.lmer(formula, lazy)
        connected.wait_for_workers(2, timeout=120)
    assert len(list(tmp_path.iterdir())) == 3
    assert_same(fit, mlm.lmer(formula, table))


def test_joblib_jobs_run_on_the_cluster(client, data):
    fit, responses = mlm.lmer("y ~ x + (1 | a)", data), data[["y", "z"]]

    def jobs():
        where = fit.bootstrap(4, lambda _: os.getpid(), seed=1, n_jobs=2).draws
        many = mlm.lmer_many("~ x + (1 | a)", data, responses, n_jobs=2).coef_table()
        return set(where["statistic"]), many, fit.bootstrap(30, seed=1, n_jobs=2).draws

    with joblib.parallel_config(backend="dask", client=client):
        workers, many, draws = jobs()
    assert workers <= set(client.run(os.getpid).values())
    assert draws.equals(fit.bootstrap(30, seed=1).draws)
    assert many.equals(mlm.lmer_many("~ x + (1 | a)", data, responses).coef_table())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ I(z - z.mean()) + (1 | a)", {}, "depends on other rows"),
        ("y ~ cr(z, knots=np.quantile(z, [0.3, 0.6])) + (1 | a)", {}, "depends on other rows"),
        ("y ~ scale(z, center=median(z)) + (1 | a)", {}, "depends on other rows"),
        ("y ~ z.shift(fill_value=0) + (1 | a)", {}, "depends on other rows"),
        ("y ~ Z + (1 | a)", {}, "Did you mean 'z'"),
        ("y ~ z + (1 | a)", {"weights": np.ones(900)}, "name of a column"),
        ("y ~ z + (1 | a)", {"weights": "W"}, "Did you mean 'w'"),
        ("y ~ z + (1 | a)", {"variance_by": "f"}, "needs the rows in memory"),
        ("y ~ z", {}, "no random term"),
    ],
)
def test_refusals(table, formula, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mlm.lmer(formula, split(table), **options)


def test_a_column_without_values_is_named(table):
    with pytest.raises(ValueError, match="Every value of 'x' is missing"):
        mlm.lmer("y ~ center(x) + (1 | a)", split(table.assign(x=np.nan)))


def test_other_rows_are_noticed_where_each_partition_has_one_value(sleep):
    by_day, formula = (
        sleep.sort_values("Days", ignore_index=True),
        "Reaction ~ I(Days / (1 + Days.max())) + (1 | Subject)",
    )
    with pytest.raises(ValueError, match="depends on other rows"):
        mlm.lmer(formula, dd.from_pandas(by_day, 10))
    fit = mlm.lmer(formula, by_day)
    assert_allclose(fit.predict(dd.from_pandas(by_day, 10)).compute(), fit.fittedvalues)
    with pytest.raises(ValueError, match="depends on other rows"):
        mlm.lmer(formula.replace("max", "rank"), by_day).predict(
            dd.from_pandas(by_day, 10)
        ).compute()


def test_large_ids_of_two_integer_types_stay_apart(data):
    data["a"] += 2**60
    parts = [data[:150], data[150:].astype({"a": "uint64"})]
    lazy = dd.from_map(lambda n: parts[n], range(2), meta=data[:0], enforce_metadata=False)
    assert mlm.lmer("y ~ x + (1 | a)", lazy).llf == pytest.approx(
        mlm.lmer("y ~ x + (1 | a)", data).llf
    )


def test_a_fit_needs_no_cluster_to_have_been_imported():
    code = (
        "import dask.dataframe as dd, mlmshrink, pandas as pd;"
        "data = pd.DataFrame({'y': [1, 2, 5, 7, 3, 3.5], 'g': list('aabbcc')});"
        "assert mlmshrink.lmer('y ~ 1 + (1 | g)', dd.from_pandas(data, 2)).nobs == 6"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
