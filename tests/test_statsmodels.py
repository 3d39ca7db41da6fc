"""statsmodels' own tools, given our classes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.imputation import mice
from statsmodels.iolib.summary2 import summary_col

import mlmshrink as mlm


def test_summary_col(data):
    fits = [mlm.lmer(f"y ~ {fixed} + (1 | a)", data) for fixed in ("1", "x + f")]
    fits[0].remove_data()
    text = str(summary_col(fits, stars=True, info_dict={"N": lambda fit: fit.nobs}))
    assert f"{fits[1].params['x']:.4f}***" in text
    assert f"({fits[0].bse['Intercept']:.4f})" in text


@pytest.mark.parametrize("term", ["f", "C(f, Sum)"])
def test_t_test_pairwise(data, term):
    fit = mlm.lmer(f"y ~ x + {term} + (1 | a)", data)
    frame, expected = (
        fit.t_test_pairwise(term, "holm").result_frame,
        fit.pairwise("f", adjust="holm"),
    )
    assert frame.index.tolist() == ["mid-lo", "top-lo", "top-mid"]
    assert_allclose(frame["coef"], -expected["estimate"])
    assert_allclose(frame["pvalue-holm"], expected["p"])
    with pytest.raises(ValueError, match="not a factor's main effect"):
        fit.t_test_pairwise("x")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_mice(data):
    complete = mlm.lmer("y ~ x + z + (1 | a)", data)
    data = data.drop(columns="f").assign(z=data["z"].where(data.index % 10 > 0))
    pooled = mice.MICE("y ~ x + z + (1 | a)", mlm.LinearMixedModel, mice.MICEData(data)).fit(1, 5)
    assert (np.abs(pooled.params - complete.params) < 2 * complete.bse).all()
    assert_allclose(pooled.bse, complete.bse, rtol=0.5)
    assert "LinearMixedModel" in str(pooled.summary())
