"""The analysis of deviance, hypothesis tests and nested tests of a GLM.

A statistic is a chi-square if the dispersion is fixed, and an F if it is estimated.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_choice, warn
from hatmatrix.families.exponential import NegativeBinomial, Poisson
from hatmatrix.inference.anova import build_marginal_functions
from hatmatrix.models.generalized.estimation import Likelihood
from hatmatrix.models.generalized.refits import Refitter, explain_missing_likelihood
from hatmatrix.models.linear import nested, term_tests
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.constrained import make_homogeneous

_MAX_COMPARED_ROWS = 5_000_000


class GeneralizedModel(NamedTuple):
    """The components of a fitted GLM. `frame` has the original rows, unless it was loaded."""

    working: LeastSquaresModel
    likelihood: Likelihood
    frame: ModelFrame | None

    @property
    def parameter_count(self) -> int:
        return self.working.solution.rank + (self.likelihood.theta_std_error is not None)

    def create_refitter(self, argument: str, alternative: str) -> Refitter:
        """`argument` requested the refits, and the error message proposes `alternative`."""
        reason = explain_missing_likelihood(self.working, self.likelihood)
        if reason or self.frame is None:
            reason = reason or "a loaded model, which has no data"
            raise HatmatrixError(f"{argument} is not possible with {reason}. Use {alternative}.")
        return Refitter(self.frame, self.working, self.likelihood)

    def test_deviance(self, increase: float, df: int, is_one_term: bool) -> tuple[float, float]:
        """Return the statistic and p-value of an increase in deviance."""
        dispersion = self.working.estimates.sigma**2
        f_statistic = increase / df / dispersion if df and dispersion > 0 else math.nan
        return self.convert_f_statistic(f_statistic, df, is_one_term)

    def convert_f_statistic(self, value: float, df: int, is_one_term: bool) -> tuple[float, float]:
        p_value = self.working.estimates.compute_p_value(value, df, is_one_term)
        return value * df if self.working.fixed_sigma else value, p_value

    def has_infinite_coefficient(self, functions: Floats) -> bool:
        signs = self.likelihood.infinite_signs
        return signs is not None and bool(functions[:, signs != 0].any())


def build_deviance_table(model: GeneralizedModel, type: object, method: str | None) -> Table:
    working, test_type = model.working, term_tests.parse_test_type(type)
    if method is None:
        method = "wald" if explain_missing_likelihood(working, model.likelihood) else "lr"
    is_wald = check_choice("method", method, ("lr", "wald")) == "wald"
    refitter = (
        None if is_wald else model.create_refitter("A likelihood-ratio test", 'method="wald"')
    )
    terms, identity = (
        term_tests.build_coded_terms(working.design),
        np.eye(len(working.design.names)),
    )
    increases: dict[bytes, float] = {}

    def compute_increase(functions: Floats) -> float:
        assert refitter is not None
        if (key := functions.tobytes()) not in increases:
            increases[key] = refitter.compute_increase(make_homogeneous(functions))
        return increases[key]

    rows = []
    for index, term in enumerate(terms):
        effect = term_tests.compute_term_effect(working, terms, index, test_type)
        if test_type == 3:
            null, alternative = build_marginal_functions(terms, term, len(identity)), identity[:0]
        else:
            omitted = term_tests.list_omitted_terms(terms, index, test_type)
            columns = [column for other in omitted for column in other.columns]
            null = identity[columns]
            alternative = identity[[column for column in columns if column not in term.columns]]
        if is_wald:
            statistic = term_tests.compute_f_test(working, effect)[0]
            statistic = math.nan if model.has_infinite_coefficient(null) else statistic
            rows.append(
                (math.nan, effect.df, *model.convert_f_statistic(statistic, effect.df, True))
            )
            continue
        increase = compute_increase(null) - compute_increase(alternative) if effect.df else 0.0
        increase = 0.0 if increase < 0 else increase
        rows.append((increase, effect.df, *model.test_deviance(increase, effect.df, True)))
    if any(map(math.isnan, increases.values())):
        warn("A model without some terms did not converge, so the tests of those terms are NaN.")
    rows.append((model.likelihood.deviance, working.n - working.solution.rank, math.nan, math.nan))
    deviance, df, statistic, p_value = np.array(rows).T
    return {
        "term": [*(term.label for term in working.design.terms), "Residuals"],
        "df": df.astype(np.int64),
        **({} if is_wald else {"deviance": deviance}),
        "statistic": statistic,
        "p_value": p_value,
    }


def test_equations(model: GeneralizedModel, system: Floats, method: str | None) -> dict[str, float]:
    """By default a Wald test, unless the equations involve an infinite coefficient."""
    is_infinite = model.has_infinite_coefficient(system[:, :-1])
    method = ("lr" if is_infinite else "wald") if method is None else method
    is_wald = check_choice("method", method, ("lr", "wald")) == "wald"
    wald = model.working.estimates.test(system)
    df = int(wald["df"])
    if is_wald:
        result = model.convert_f_statistic(
            math.nan if is_infinite else wald["statistic"], df, False
        )
    else:
        refitter = model.create_refitter("A likelihood-ratio test", 'method="wald"')
        result = model.test_deviance(refitter.compute_increase(system), df, False)
    return {"statistic": result[0], "df": df, "p_value": result[1]}


def build_nested_deviance_table(models: Sequence[GeneralizedModel]) -> Table:
    largest = max(models, key=lambda model: model.parameter_count)
    rows = [(math.nan,) * 4]
    for pair in itertools.pairwise(models):
        small, large = sorted(pair, key=lambda model: model.parameter_count)
        _check_same_family(small.likelihood, large.likelihood)
        nested.check_same_rows([model.working.n for model in pair], [model.frame for model in pair])
        rows.append(_test_nested_pair(small, large, largest))
    return {
        "model": [model.working.formula for model in models],
        "df_residual": np.array(
            [model.working.n - model.working.solution.rank for model in models]
        ),
        "residual_deviance": np.array([model.likelihood.deviance for model in models]),
        **dict(zip(("df", "deviance", "statistic", "p_value"), np.array(rows).T, strict=True)),
    }


def _test_nested_pair(
    small: GeneralizedModel, large: GeneralizedModel, largest: GeneralizedModel
) -> tuple[float, float, float, float]:
    df = large.parameter_count - small.parameter_count
    decrease = small.likelihood.deviance - large.likelihood.deviance
    has_theta = large.likelihood.theta_std_error is not None
    if has_theta:
        decrease = 2 * (large.likelihood.log_likelihood - small.likelihood.log_likelihood)
    tolerance = 1e-7 * (small.likelihood.deviance + small.likelihood.null_deviance * 1e-5)
    is_worse = decrease < -tolerance - 1e-9 and not large.likelihood.is_firth
    if is_worse or not _is_nested(small, large):
        raise nested.create_not_nested_error(small.working.formula, large.working.formula)
    decrease = max(decrease, 0.0)
    if df and (largest.working.sandwich or large.likelihood.is_firth):
        if largest.working.sandwich:
            nested.check_robust(large.working)
        system = nested.build_omitted_equations(small.working, large.working)
        has_likelihood = not explain_missing_likelihood(large.working, large.likelihood)
        test = test_equations(large, system, "lr" if has_likelihood else "wald")
        return test["df"], decrease, test["statistic"], test["p_value"]
    statistic, p_value = largest.test_deviance(decrease, df, False)
    is_poisson = isinstance(small.likelihood.family.distribution, Poisson)
    if has_theta and is_poisson and small.likelihood.theta_std_error is None:
        # The Poisson is on the boundary of theta, so the null distribution is an equal mixture.
        tail = special.chdtrc(df - 1, statistic) if df > 1 else float(statistic < 1e-9)
        p_value = (p_value + tail) / 2
    return df, decrease, statistic, p_value


def _check_same_family(small: Likelihood, large: Likelihood) -> None:
    a, b = small.family.distribution, large.family.distribution
    is_same = (a.name, vars(a)) == (b.name, vars(b)) and small.theta_std_error is None
    if large.theta_std_error is not None:
        is_same = type(a) in (Poisson, NegativeBinomial)
    if not is_same or len({(each.family.link.name, each.is_firth) for each in (small, large)}) > 1:
        first, second = (
            f"{each.family.distribution.name} with link {each.family.link.name}"
            + " and firth=True" * each.is_firth
            for each in (small, large)
        )
        raise HatmatrixError(
            f"anova needs the same family, link, theta and power, but the fits are {first} and "
            f"{second}. Compare their AIC."
        )


def _is_nested(small: GeneralizedModel, large: GeneralizedModel) -> bool:
    """Whether the columns and offset of `large` reproduce the linear predictor of `small`."""
    designs, solution = (small.working.design, large.working.design), small.working.solution
    offsets = [[node.text for node in design.offsets] for design in designs]
    if set(designs[0].names) <= set(designs[1].names) and offsets[0] == offsets[1]:
        return True
    if not (small.frame and large.frame) or large.working.n > _MAX_COMPARED_ROWS:
        return True
    predictions = small.frame.collect_arrays(
        lambda batch: {"row": batch.positions, "eta": solution.predict_rows(batch, batch.offset)}
    )

    def replace_response(batch: Batch) -> Batch:
        start = np.searchsorted(predictions["row"], batch.positions[0]) if len(batch) else 0
        dense = batch.dense.copy(order="K")
        dense[:, -1] = np.resize(predictions["eta"][start : start + len(batch)], len(batch))
        dense[:, -1] -= 0.0 if batch.offset is None else batch.offset
        return replace(batch, dense=dense)

    moments = large.frame.map_blocks(replace_response).compute_moments()
    total = np.linalg.norm(moments.cholesky_factor[int(moments.intercept) :, -1])
    return bool(math.sqrt(moments.rss) <= 1e-7 * total)
