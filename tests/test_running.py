"""Progress, interruption, failure to converge, and fits side by side."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from designs import counted, crossed, visits
from threadpoolctl import threadpool_info

import mlmshrink as mlm
from mlmshrink import progress
from mlmshrink.engine.linear import newton
from mlmshrink.engine.optimiser import minimise
from mlmshrink.fitting import solve

FORMULA = "y ~ x + (x | a) + (1 | b)"


@pytest.mark.parametrize("terminal", [True, False])
def test_long_fits_show_progress_only_to_a_person(data, capsys, monkeypatch, terminal):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    mlm.lmer(FORMULA, data)
    assert ("Fitting: 0it" in capsys.readouterr().err) == terminal


def test_a_huge_fit_shows_progress_before_its_first_iteration(data, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", float("inf"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    mlm.lmer(FORMULA, data)
    assert "Fitting" not in capsys.readouterr().err
    monkeypatch.setattr(solve, "_LONG_WORK", 0)
    monkeypatch.setattr(progress, "tqdm", partial(progress.tqdm, mininterval=0))
    mlm.lmer(FORMULA, data)
    assert re.search(r"Fitting: 0it.*criterion \d", capsys.readouterr().err, re.DOTALL)


def test_an_interrupt_passes_through_and_restores_the_threads(data, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    before = threadpool_info()
    monkeypatch.setattr(newton, "newton_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mlm.lmer(FORMULA, data)
    assert threadpool_info() == before


def test_a_fit_that_is_cut_short_says_so(data, monkeypatch):
    monkeypatch.setattr(minimise, "MAX_ITERATIONS", 2)
    with pytest.warns(UserWarning, match="did not converge"):
        fit = mlm.lmer(FORMULA, data)
    assert not fit.converged
    assert "did not converge" in str(fit.summary())


def test_fits_in_threads_do_not_disturb_each_other():
    def criterion(seed):
        return mlm.lmer(FORMULA, crossed(seed)).llf

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(criterion, range(8))) == pytest.approx(
            [criterion(s) for s in range(8)]
        )


def test_every_kind_of_job_gives_the_same_in_threads():
    shared, series = mlm.lmer(FORMULA, crossed(0)), mlm.AR1(time="t", within="s")
    jobs = [
        lambda: mlm.glmer(FORMULA, counted("negative_binomial"), "negative_binomial").coef_table(),
        lambda: mlm.lmer("y ~ x + (1 | b)", visits(), correlation=series).coef_table(),
        lambda: mlm.lmer_many("~ x + (x | a)", crossed(1), ["y", "z"]).coef_table(),
        lambda: shared.sample(100, seed=1).draws,
        lambda: shared.bootstrap(20, seed=1).draws,
        lambda: shared.profile("sigma").conf_int(),
    ]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda job: job(), 2 * jobs))
    for table, alone in zip(together, 2 * [job() for job in jobs], strict=True):
        assert table.equals(alone)
