"""Saved fits are whole, plain and safe to write."""

import copy
import datetime
import io
import pickle
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from designs import counted, crossed, visits
from numpy.testing import assert_allclose
from relatives import genomic, pedigree, records

import mlmshrink as mlm
from mlmshrink.models import saved
from mlmshrink.models.plain import plain, revived


@pytest.fixture
def fit(data):
    def squash(values):
        return np.tanh(values)

    data = data.set_index([data.index // 2, data["f"].rename("key")])
    formula = "y ~ poly(x, 2) + bs(z, df=4) + C(f, Sum) + offset(w) + (squash(x) | a) + (1 | b:f)"
    return mlm.lmer(formula, data, weights="w")


def test_a_new_process_predicts_and_summarises_the_same(fit, data, tmp_path):
    fit.save(tmp_path / "fit.pkl")
    data.to_pickle(tmp_path / "data.pkl")
    script = (
        "import mlmshrink, pandas; fit = mlmshrink.load('fit.pkl'); print(fit.summary());"
        "fit.predict(pandas.read_pickle('data.pkl')).to_pickle('out.pkl')"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert run.stdout == f"{fit.summary()}\n"
    assert_allclose(pd.read_pickle(tmp_path / "out.pkl"), fit.fittedvalues)


@pytest.mark.parametrize("clone", [lambda fit: pickle.loads(pickle.dumps(fit)), copy.deepcopy])
def test_a_pickled_fit_is_whole(fit, clone):
    again = clone(fit)
    pd.testing.assert_series_equal(again.resid, fit.resid)
    pd.testing.assert_frame_equal(again.coef_table(), fit.coef_table())
    pd.testing.assert_frame_equal(again.shrinkage("b:f"), fit.shrinkage("b:f"))
    assert again.model.fit().llf == fit.llf


def assert_portable(value):
    """A pickle names nothing but the loader, NumPy and Python's own, and has no long doubles."""
    modules, pickled = set(), pickle.dumps(value)

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module if "mlmshrink" in module else module.partition(".")[0])
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickled)).load()
    assert modules <= {"mlmshrink", "numpy", "builtins", "datetime"}
    for trace in (b"pandas", b"pytz", b"dateutil", b"\x03f16"):
        assert trace not in pickled


def test_the_file_names_only_the_loader_and_numpy(fit):
    assert_portable(fit)


def test_remove_data_leaves_no_rows_and_still_predicts(fit, data):
    fitted, table = fit.fittedvalues, fit.shrinkage("a")
    traces = [data["y"].to_numpy()[7].tobytes(), data["w"].to_numpy()[7:9].tobytes()]
    assert all(trace in pickle.dumps(fit) for trace in traces)
    fit.remove_data()
    assert not any(trace in pickle.dumps(fit) for trace in traces)
    again = pickle.loads(pickle.dumps(fit))
    assert_allclose(again.predict(data), fitted)
    pd.testing.assert_frame_equal(again.shrinkage("a"), table)
    assert "Fixed effects" in str(again.summary())
    with pytest.raises(ValueError, match="remove_data"):
        again.resid  # noqa: B018


def test_saving_without_rows_keeps_them_in_memory(fit, tmp_path):
    fit.save(tmp_path / "fit.pkl", remove_data=True)
    assert mlm.load(tmp_path / "fit.pkl").model.prepared.kept_rows is None
    assert len(fit.resid) == 300


def test_a_failed_save_leaves_the_old_file(fit, data, tmp_path):
    class Local:
        pass

    fit.save(tmp_path / "fit.pkl")
    unpicklable = mlm.lmer("y ~ x + (1 | a)", data.set_index(pd.Index([Local()] * 300)))
    with pytest.raises((pickle.PicklingError, AttributeError)):
        unpicklable.save(tmp_path / "fit.pkl")
    assert [path.name for path in tmp_path.iterdir()] == ["fit.pkl"]
    assert mlm.load(tmp_path / "fit.pkl").llf == fit.llf


def test_foreign_damaged_and_newer_files_are_refused(fit):
    with pytest.raises(ValueError, match="not a complete saved fit"):
        mlm.load(io.BytesIO(pickle.dumps(fit)[:500]))
    with pytest.raises(ValueError, match="not a complete saved fit"):
        mlm.load(io.BytesIO(b"clinic,y\nnorth,1\n"))
    with pytest.raises(ValueError, match="holds a list"):
        mlm.load(io.BytesIO(pickle.dumps([])))
    state = saved.to_state(fit._fit)
    with pytest.raises(ValueError, match="Upgrade mlmshrink"):
        mlm.restore(state | {"format": saved.FORMAT + 1})
    with pytest.raises(ValueError, match="damaged"):
        mlm.restore(state | {"criterion": 0.0})


def test_a_file_in_format_1_opens_whole():
    """The file is never rewritten: it stands for those that users have."""
    saved_fit = mlm.load(Path(__file__).parent / "data" / "format1.pkl")
    data = crossed(4, n=60, levels=(8, 4))
    data.loc[3, "z"] = np.nan
    fit = mlm.lmer(saved_fit.model.formula, data, weights="w")
    for part in (
        lambda f: f.predict(data),
        lambda f: f.resid,
        lambda f: f.anova(),
        lambda f: f.marginal_means("f"),
        lambda f: f.shrinkage("a"),
        lambda f: f.r2(),
    ):
        assert_allclose(part(saved_fit), part(fit), rtol=1e-3, atol=1e-4)
    assert "1 with missing values" in str(saved_fit.summary())


def test_format_1_gets_what_the_posterior_needs_from_its_rows():
    saved_fit = mlm.load(Path(__file__).parent / "data" / "format1.pkl")
    data = crossed(4, n=60, levels=(8, 4)).drop(index=3)
    fit = mlm.lmer(saved_fit.model.formula, data, weights="w")
    for ours, theirs in zip(saved_fit._fit.problem.spread, fit._fit.problem.spread, strict=True):
        assert_allclose(ours, theirs, atol=1e-12)


def test_format_1_without_rows():
    saved_fit = mlm.load(Path(__file__).parent / "data" / "format1_without_rows.pkl")
    fit = mlm.lmer(saved_fit.model.formula, data := crossed(4, n=60, levels=(8, 4)))
    assert_allclose(saved_fit.predict(data), fit.predict(data), atol=1e-4)
    assert_allclose(saved_fit.icc(), fit.icc(), atol=1e-4)
    with pytest.raises(ValueError, match="Fit it again"):
        saved_fit.sample()


def fits_of_format_2():
    counts = counted("negative_binomial", n=60).assign(y=lambda d: d["y"] * (d["f"] != "top"))
    options = {"correlation": mlm.AR1(time="t", within="s"), "variance_by": "f"}
    return {
        "generalized": mlm.glmer("y ~ x + f + (1 | b)", counts, "negative_binomial"),
        "serial": mlm.lmer("y ~ x + f + (1 | b)", visits(subjects=6), **options),
    }


def assert_same_tests(saved_fit, fit):
    """Generalized fits had z tests, and kept only some of the sums that today's tests use."""
    ddf = "asymptotic" if hasattr(fit, "family") else None
    assert_allclose(saved_fit.coef_table(ddf), fit.coef_table(ddf), rtol=1e-3, atol=1e-4)
    assert_allclose(saved_fit.pvalues, fit.pvalues, atol=0.01)


def with_theta_known(fit):
    """Formats 2 and 3 do not hold the error of a negative binomial's shape."""
    if hasattr(fit, "family"):
        solution = fit._fit.solution
        root = np.pad(solution.estimates.cov_root[1:, 1:], (1, 0))
        solution.estimates = replace(solution.estimates, cov_root=root)
    return fit


@pytest.mark.filterwarnings("ignore:Separation")
def test_files_in_format_2_open_whole():
    """These files are never rewritten either."""
    for name, fit in fits_of_format_2().items():
        saved_fit = mlm.load(Path(__file__).parent / "data" / f"format2_{name}.pkl")
        assert_same_tests(saved_fit, fit)
        fit = with_theta_known(fit)
        for part in (
            lambda f: f.residual_params,
            lambda f: f.resid_pearson,
            lambda f: f.shrinkage("b"),
            lambda f: f.predict(),
            lambda f: [f.llf, f.aic],
        ):
            assert_allclose(part(saved_fit), part(fit), rtol=1e-3, atol=1e-4)


def fits_of_format_3():
    days = pd.date_range("2024-03-26", periods=12, tz="Europe/Berlin")
    dated = visits(subjects=6).assign(day=lambda d: days[d["t"]])
    counts, slopes = counted("negative_binomial", n=60), crossed(4, n=60, levels=(8, 4))
    serial = mlm.AR1(time="day", within="s")
    return {
        "linear": (
            mlm.lmer("y ~ I(x - x.mean()) + group_mean(z, a) + (1 | a) + (1 | b)", slopes),
            slopes,
        ),
        "generalized": (mlm.glmer("y ~ x + (1 | b)", counts, "negative_binomial"), counts),
        "serial": (
            mlm.lmer("y ~ x + day.dt.day + (1 | b)", dated, correlation=serial),
            dated,
        ),
    }


def test_files_in_format_3_open_whole():
    """They were saved without their rows, and are never rewritten."""
    for name, (fit, data) in fits_of_format_3().items():
        saved_fit = mlm.load(Path(__file__).parent / "data" / f"format3_{name}.pkl")
        assert_allclose(saved_fit.predict(data), fit.predict(data), atol=1e-4)
        assert_same_tests(saved_fit, fit)
        fit = with_theta_known(fit)
        for part in (lambda f: f.shrinkage("b"), lambda f: f.llf):
            assert_allclose(part(saved_fit), part(fit), rtol=1e-3, atol=1e-4)


def fit_of_format_4(name):
    (parents, kinship), counts = pedigree(), counted("negative_binomial")
    animals, trial = records(kinship), visits(most=4, subjects=30)
    counts["y"] *= np.arange(len(counts)) % 4 > 0
    rated = counts.assign(y=counts["y"].clip(0, 3))
    unstructured = mlm.Unstructured(time="t", within="s")
    of_counts = "y ~ x + (1 | a) + (1 | b)"
    model, formula, data, options = {
        "zeros": (mlm.glmer, of_counts, counts, {"family": "negative_binomial", "zero": "~ 1"}),
        "ordinal": (mlm.glmer, of_counts, rated, {"family": "ordinal"}),
        "iterative": (mlm.lmer, of_counts, counts, {"solver": "iterative"}),
        "robust": (mlm.lmer, "y ~ x + f", trial, {"correlation": unstructured}),
        "pedigree": (mlm.lmer, "y ~ x + (1 | id)", animals, {"id": mlm.Pedigree(parents)}),
        "genomic": (mlm.lmer, "y ~ x + (1 | id)", animals, {"id": genomic(kinship.index)}),
        "members": (mlm.lmer, "y ~ x + (1 | mm(id, other))", animals, {}),
    }[name]
    fit = model(formula, data, **{"level_cov": options} if "id" in options else options)
    return fit.get_robustcov_results() if name == "robust" else fit, data


@pytest.mark.parametrize(
    "name", ["zeros", "ordinal", "iterative", "robust", "pedigree", "genomic", "members"]
)
def test_files_in_format_4_open_whole(name):
    """These files are never rewritten."""
    fit, data = fit_of_format_4(name)
    saved_fit = mlm.load(Path(__file__).parent / "data" / f"format4_{name}.pkl")
    for part in (
        lambda f: f.coef_table(),
        lambda f: f.predict(data),
        lambda f: f.residual_params,
        lambda f: [f.llf, *(f.shrinkage(factor)["se"].mean() for factor in f.ranef())],
    ):
        assert_allclose(part(saved_fit), part(fit), rtol=1e-3, atol=1e-4)


def test_format_2_with_the_zones_of_pandas_2():
    """Its labels, index and ``start`` name pytz, which pandas 3 does not install."""
    days = pd.date_range("2024-03-26", periods=12, tz="Europe/Berlin")
    data = visits(subjects=6).assign(day=lambda d: days[d["t"]])
    old = mlm.load(Path(__file__).parent / "data" / "format2_zoned.pkl")
    options = {"correlation": mlm.AR1(time="elapsed", within="s"), "eval_env": {"start": days[0]}}
    data["elapsed"] = (data["day"] - days[0]) / pd.Timedelta(days=1)
    fit = mlm.lmer(old.model.formula, data, **options)
    new = data.assign(day=data["day"] + pd.Timedelta(days=20), elapsed=data["elapsed"] + 20)
    for saved_fit in (old, pickle.loads(pickle.dumps(old))):
        assert saved_fit.ranef()["day"].index.tolist() == days.tolist()
        assert_allclose(saved_fit.residual_params, fit.residual_params, rtol=1e-4)
        for rows, forecast in ((data, False), (new, True)):
            assert_allclose(
                saved_fit.predict(rows, forecast=forecast),
                fit.predict(rows, forecast=forecast),
                atol=1e-4,
            )
    assert_portable(old)


def saved_bytes(fit):
    fit.save(file := io.BytesIO())
    return file.getvalue()


def test_every_flipped_bit_and_every_cut_is_found():
    whole = saved_bytes(mlm.lmer("y ~ 1 + (1 | b)", crossed(4, n=20, levels=(4, 3))))
    for place in range(len(whole)):
        flipped = [bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :] for bit in range(8)]
        for rest in (b"", *flipped):
            with pytest.raises(ValueError, match="damaged"):
                mlm.load(io.BytesIO(whole[:place] + rest))


def test_pickle_opens_a_file_and_checks_it(fit):
    whole = bytearray(saved_bytes(fit))
    assert pickle.loads(whole).params.equals(fit.params)
    whole[len(whole) // 2] ^= 1
    with pytest.raises(ValueError, match="checksum"):
        pickle.loads(whole)


def test_fits_follow_each_other_in_a_file(fit):
    file = io.BytesIO(saved_bytes(fit) + pickle.dumps(fit, 0) + saved_bytes(fit) + b"rest")
    assert [mlm.load(file).llf for _ in range(3)] == [fit.llf] * 3
    assert file.read() == b"rest"


def test_a_missing_module_is_named(data, monkeypatch):
    module = types.ModuleType("clinic_ids")
    module.Id = type("Id", (), {"__module__": "clinic_ids"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "clinic_ids", module)
        whole = saved_bytes(mlm.lmer("y ~ x + (1 | a)", data.set_axis([module.Id()] * 300)))
    with pytest.raises(ModuleNotFoundError, match="needs the module 'clinic_ids'"):
        mlm.load(io.BytesIO(whole))


ZONED = pd.date_range("2024-10-26 22:00", periods=6, freq="h", tz="Europe/Berlin")
LABELS = {
    "zoned": ZONED,
    "offset": ZONED.tz_convert("+05:30").as_unit("s"),
    "old": pd.date_range("1500", periods=6, freq="MS", unit="s"),
    "durations": ZONED - ZONED[0],
    "dates": pd.Index([datetime.date(2024, 1, day) for day in range(1, 7)]),
    "periods": pd.period_range("2024Q1", periods=6, freq="Q-MAR"),
    "intervals": pd.interval_range(0, 6, closed="left"),
    "zoned intervals": pd.IntervalIndex.from_arrays(ZONED, ZONED + pd.Timedelta(minutes=5)),
    "categories": pd.CategoricalIndex(list("fbdace"), list("zfedcba"), ordered=True),
    "bins": pd.CategoricalIndex(pd.cut(range(6), 6)),
    "nullable": pd.Index(range(2**60, 2**60 + 6), dtype="Int64"),
    "strings": pd.Index(list("fbdace"), dtype="string"),
    "text": pd.Index(list("fbdace")),
    "objects": pd.Index(list("fbdace"), dtype=object),
    "tuples": pd.Index([(time, "a") for time in ZONED], tupleize_cols=False),
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_labels_come_back_the_same(data, labels):
    own = labels[np.arange(300) * 7 % 6]
    data = data.assign(v=pd.Series(own, dtype=own.dtype)).set_axis(own.rename("row"))
    fit = mlm.lmer("y ~ center(x) + (1 | v) + (1 | v:f)", data, variance_by="v")
    assert_portable(fit)
    again = mlm.load(io.BytesIO(saved_bytes(fit)))
    pd.testing.assert_series_equal(again.resid, fit.resid)
    for name, effects in fit.ranef().items():
        pd.testing.assert_frame_equal(again.ranef()[name], effects)
    assert_allclose(again.predict(data), fit.fittedvalues)


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_whatever_a_transform_learns_has_a_plain_form(labels):
    gapped = pd.Series(labels, labels, labels.dtype).mask(np.arange(6) == 0)
    learnt = {"by label": {labels[1]: [labels[0], pd.NA, pd.NaT]}, "set": set(labels)}
    state = plain((learnt, gapped, gapped.to_frame(labels[0]), np.asarray(labels, object)))
    assert_portable(state)
    again, series, frame, objects = revived(state)
    assert again == learnt
    pd.testing.assert_series_equal(series, gapped)
    pd.testing.assert_frame_equal(frame, gapped.to_frame(labels[0]))
    assert objects.tolist() == labels.tolist()


def test_arrow_and_dateutil_labels_come_back_as_ordinary_ones():
    for index in (
        pd.Index(pd.arrays.ArrowExtensionArray(pa.array(ZONED))),
        ZONED.tz_convert("dateutil/Europe/Berlin"),
    ):
        assert_portable(plain(index))
        assert revived(plain(index)).dtype == ZONED.dtype
        assert revived(plain(index)).tolist() == ZONED.tolist()


def test_the_callers_dates_are_plain_even_inside_a_function(data):
    start, doses = ZONED[0], pd.Series([1.0, 2, 4], ["lo", "mid", "top"])

    def hours(times):
        return (times - start).dt.total_seconds() / 3600

    data["day"] = ZONED[np.arange(300) % 6]
    formula = "y ~ hours(day) + I(day > start) + I(f.map(doses)) + (1 | a)"
    fit = mlm.lmer(formula, data, eval_env={"start": start, "hours": hours, "doses": doses})
    again = copy.deepcopy(mlm.load(io.BytesIO(saved_bytes(fit))))
    assert_portable(again)
    assert_allclose(again.predict(data), fit.fittedvalues)
    pd.testing.assert_frame_equal(again.marginal_means("f"), fit.marginal_means("f"))
