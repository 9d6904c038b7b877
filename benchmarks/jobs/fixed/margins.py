"""Average marginal effects, including the fit."""

import numpy as np
lazy import statsmodels.api as sm

import hatmatrix as hm
from benchmarks.harness import PythonCall
from benchmarks.interfaces import FixedCase
from benchmarks.jobs.fixed.glm import make_predictors
from benchmarks.registry import register_job


@register_job("Logistic and all average slopes", "1e5 x 10")
def build_average_slopes_case():
    rng, x, eta = make_predictors(100_000, 10)
    y = (rng.logistic(size=len(x)) < eta).astype(float)
    ours = PythonCall(
        "",
        lambda: hm.glm(x, y, family="binomial").slopes(average=True),
        lambda table: np.append(table["estimate"], table["std_error"]),
    )
    peer = PythonCall(
        "statsmodels",
        lambda: sm.Logit(y, sm.add_constant(x)).fit(disp=False).get_margeff(),
        lambda effects: np.append(effects.margeff, effects.margeff_se),
    )
    return FixedCase(ours, [peer])
