"""Saved fits are whole, plain and safe to write."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from designs import counted, crossed, visits
from numpy.testing import assert_allclose

import mlmshrink as mlm
from mlmshrink.models import saved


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


def test_the_file_names_only_the_loader_and_numpy(fit):
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module if "mlmshrink" in module else module.partition(".")[0])
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickletools.optimize(pickle.dumps(fit)))).load()
    assert modules <= {"mlmshrink", "numpy", "builtins"}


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
    with pytest.raises(ValueError, match="holds a list"):
        mlm.load(io.BytesIO(pickle.dumps([])))
    plain = saved.to_state(fit._fit)
    with pytest.raises(ValueError, match="Upgrade mlmshrink"):
        mlm.restore(plain | {"format": saved.FORMAT + 1})
    with pytest.raises(ValueError, match="damaged"):
        mlm.restore(plain | {"criterion": 0.0})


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


@pytest.mark.filterwarnings("ignore:Separation")
def test_files_in_format_2_open_whole():
    """These files are never rewritten either."""
    for name, fit in fits_of_format_2().items():
        saved_fit = mlm.load(Path(__file__).parent / "data" / f"format2_{name}.pkl")
        for part in (
            lambda f: f.coef_table(),
            lambda f: f.residual_params,
            lambda f: f.resid_pearson,
            lambda f: f.shrinkage("b"),
            lambda f: f.predict(),
            lambda f: [f.llf, f.aic],
        ):
            assert_allclose(part(saved_fit), part(fit), rtol=1e-3, atol=1e-4)
