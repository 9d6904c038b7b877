"""Read generalised linear models."""

import math
from dataclasses import replace

from hatmatrix.families.family import get_family
from hatmatrix.families.links import LINKS
from hatmatrix.models.generalized.estimation import Likelihood
from hatmatrix.models.generalized.fit import GeneralizedFit, build_generalized_fit
from hatmatrix.serialization.matrices import decode_vector
from hatmatrix.serialization.reader.common import require_value
from hatmatrix.serialization.reader.linear import read_linear_fields, read_search_history
from hatmatrix.serialization.schema.model import Model


def read_generalized(model: Model) -> GeneralizedFit:
    fields, statistics, saved_family = read_linear_fields(model), model.statistics, model.family
    saved = require_value("statistics.likelihood", statistics.likelihood)
    link, theta, power = LINKS[saved_family.link], saved_family.theta, saved_family.power
    family = get_family(saved_family.distribution, link, theta=theta, power=power)
    signs = None
    if saved.infinite_signs is not None:
        signs = decode_vector("infinite_signs", saved.infinite_signs, len(fields["design"].names))
    likelihood = Likelihood(
        family=family,
        deviance=require_value("statistics.deviance", statistics.deviance),
        null_deviance=math.nan if statistics.null_deviance is None else statistics.null_deviance,
        log_likelihood=require_value("statistics.log_likelihood", statistics.log_likelihood),
        is_binary=saved_family.binary_response,
        converged=model.diagnostics.converged,
        is_firth=saved.firth,
        is_on_boundary=saved.on_boundary,
        theta_std_error=saved.theta_std_error,
        infinite_signs=signs,
        separated_row_count=saved.separated_row_count,
    )
    least_squares = replace(
        fields["least_squares"],
        solution=replace(fields["least_squares"].solution, rss=saved.pearson_statistic),
        fixed_sigma=1.0 if family.distribution.has_fixed_dispersion else None,
    )
    fit = build_generalized_fit(least_squares, likelihood, fields["training"], None)
    return replace(fit, search=read_search_history(model, "deviance")) if statistics.tuning else fit
