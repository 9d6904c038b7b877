"""Write generalised linear models."""

import math

from msgspec.structs import replace

from hatmatrix.families.links import LINKS
from hatmatrix.models.generalized.fit import GeneralizedFit
from hatmatrix.serialization.schema import model as schema
from hatmatrix.serialization.writer.design import make_unsupported_error
from hatmatrix.serialization.writer.linear import write_least_squares, write_search_history


def write_generalized(fit: GeneralizedFit) -> schema.Model:
    likelihood, model = fit.likelihood, write_least_squares(fit, fit.least_squares)
    distribution, link = likelihood.family.distribution, likelihood.family.link
    if type(link) is not type(LINKS.get(link.name)):
        raise make_unsupported_error(link)
    signs = likelihood.infinite_signs
    family = schema.Family(
        distribution.name,
        link.name,
        binary_response=likelihood.is_binary,
        theta=vars(distribution).get("theta"),
        power=vars(distribution).get("power"),
    )
    statistics = replace(
        model.statistics,
        tuning=write_search_history(fit.search) if fit.search else None,
        deviance=likelihood.deviance,
        null_deviance=None if math.isnan(likelihood.null_deviance) else likelihood.null_deviance,
        log_likelihood=likelihood.log_likelihood,
        likelihood=schema.Likelihood(
            pearson_statistic=fit.least_squares.solution.rss,
            firth=likelihood.is_firth,
            on_boundary=likelihood.is_on_boundary,
            theta_std_error=likelihood.theta_std_error,
            infinite_signs=None if signs is None else signs.tolist(),
            separated_row_count=likelihood.separated_row_count,
        ),
    )
    diagnostics = replace(model.diagnostics, converged=likelihood.converged)
    return replace(
        model, model_type="glm", family=family, statistics=statistics, diagnostics=diagnostics
    )
