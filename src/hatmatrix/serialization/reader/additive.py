"""Read a generalized additive model.

The compiled loops check no bounds, so every column offset is derived here and none is read.
"""

import math

import numpy as np

from hatmatrix.design.design import Design
from hatmatrix.design.smooths import splines, thin_plate
from hatmatrix.design.smooths.basis import Basis
from hatmatrix.design.smooths.coordinates import Coordinates
from hatmatrix.design.smooths.model_matrix import ModelMatrix, ParametricTerms, Term
from hatmatrix.design.smooths.smooth import Smooth
from hatmatrix.design.smooths.specification import MAX_SIZE, RANDOM, Margin, SmoothSpec
from hatmatrix.families.family import get_family
from hatmatrix.inference.smooth_tests import compute_posterior
from hatmatrix.models.additive.arguments import check_coefficient_count
from hatmatrix.models.additive.fit import AdditiveFit
from hatmatrix.models.additive.predictor import allow_unseen_levels, build_predictor
from hatmatrix.models.additive.summary import FitSummary
from hatmatrix.runtime.threads import limit_blas_threads
from hatmatrix.serialization.matrices import check, decode_indices, decode_matrix, decode_vector
from hatmatrix.serialization.reader import common
from hatmatrix.serialization.reader.common import require_type, require_value
from hatmatrix.serialization.reader.design import read_knots
from hatmatrix.serialization.reader.linear import read_sandwich
from hatmatrix.serialization.schema import predictor as schema
from hatmatrix.serialization.schema.model import Model
from hatmatrix.serialization.schema.tuning import SmoothingParameterSearch
from hatmatrix.solvers.additive.penalized import invert_penalized_gram

_CUBIC_CLASSES = {"cr": splines.CubicSpline, "cs": splines.ShrunkSpline, "cc": splines.CyclicSpline}


def read_additive(model: Model) -> AdditiveFit:
    fields, statistics = common.read_fit_fields(model), model.statistics
    saved = require_type("predictor", model.predictor, schema.AdditivePredictor)
    covariance = require_type("covariance", model.covariance, schema.PenalizedCovariance)
    search = require_type("tuning", statistics.tuning, SmoothingParameterSearch)
    record = model.family
    family = get_family(record.distribution, record.link, theta=record.theta, power=record.power)
    matrix = _read_model_matrix(saved, fields["design"], model)
    size, count = matrix.size, sum(len(term.coordinates.penalties) for term in matrix.terms)
    dispersion = require_value("family.dispersion", model.family.dispersion)
    check(not dispersion < 0, f"family.dispersion is {dispersion}, which is negative")
    coef = decode_vector("predictor.coefficients", saved.coefficients, size)
    gram = decode_matrix("information", covariance.information, size, size)
    rho = decode_vector("smoothing", covariance.log_smoothing_parameters, count)
    ridge, training = np.exp(rho).dot(matrix.penalties), fields["training"]
    with limit_blas_threads(size):
        inverse = invert_penalized_gram(gram, ridge, matrix.levels)[0]
    scale = None if family.distribution.has_fixed_dispersion else dispersion
    posterior = compute_posterior(coef, gram, ridge, inverse, training.row_count, scale)
    summary = FitSummary(
        method=search.criterion,
        criterion_hessian=decode_matrix("hessian", search.hessian, count, count, finite=False),
        deviance=require_value("statistics.deviance", statistics.deviance),
        null_deviance=require_value("statistics.null_deviance", statistics.null_deviance),
        log_likelihood=require_value("statistics.log_likelihood", statistics.log_likelihood),
        is_binary=model.family.binary_response,
        is_theta_estimated=search.includes_theta,
        converged=model.diagnostics.converged,
        separating_terms=tuple(model.diagnostics.separating_terms),
    )
    robust = read_sandwich(covariance.sandwich, size)
    return AdditiveFit(
        design=allow_unseen_levels(fields["design"], matrix),
        predictor=build_predictor(family, matrix, posterior, rho, training.is_weighted, robust),
        training=training,
        fit_summary=summary,
    )


def _read_model_matrix(
    saved: schema.AdditivePredictor, design: Design, model: Model
) -> ModelMatrix:
    smooths = tuple(_read_smooth(smooth, design) for smooth in saved.smooths)
    check_coefficient_count(len(design.names), smooths)
    parametric = _read_parametric_terms(saved, model)
    column_indices, start = parametric.locate_columns(
        [part for term in design.layout.coded for part in term.columns]
    )
    terms = []
    for index, (smooth, record) in enumerate(zip(smooths, saved.smooths, strict=True)):
        levels = [block.by_level or 0 for block in record.blocks]
        decode_indices(f"by_level in {record.text}", levels, smooth.level_count)
        column_count = smooth.column_count // smooth.level_count
        for level, block in zip(levels, record.blocks, strict=True):
            term = Term(
                name=block.name,
                smooth=index,
                level=level if smooth.by_levels else None,
                column_start=start + level * column_count,
                column_stop=start + (level + 1) * column_count,
                coordinates=_read_coordinates(block, smooth, column_count),
                aliased_count=block.confounded_count,
            )
            terms.append(term)
        start += smooth.level_count * column_count
    return ModelMatrix(
        parametric=parametric,
        parametric_columns=column_indices,
        smooths=smooths,
        terms=tuple(terms),
        columns=start,
    )


def _read_parametric_terms(saved: schema.AdditivePredictor, model: Model) -> ParametricTerms:
    count, center = len(model.design.column_names), [*saved.center, 0.0]
    moments, aliased = None, np.zeros(count, dtype=bool)
    if saved.cross_products is not None:
        moments = common.read_moments(saved.cross_products, saved.cross_product_center, model)
        aliased = moments.aliased
    indicators = decode_indices("indicator_columns", saved.indicator_columns, count)
    whitened_count = count - len(indicators) - int(aliased.sum())
    return ParametricTerms(
        shift=decode_vector("predictor.center", center, count + 1),
        whitening=decode_matrix("whitening", saved.whitening, count, whitened_count),
        sparse=indicators,
        aliased=aliased,
        moments=moments,
    )


def _read_smooth(saved: schema.Smooth, design: Design) -> Smooth:
    variables = design.extras
    for name in (*saved.ranges, *saved.groups, *filter(None, [saved.by])):
        is_valid = name in variables and variables[name].width is None
        check(is_valid, f"{saved.text} reads {name!r}, which is not a vector in smooth_variables")
    check(not any(variables[name].levels for name in saved.ranges), "a factor has a range")
    groups = {
        name: require_value("a group's levels", variables[name].levels) for name in saved.groups
    }
    if saved.margins:
        names = [name for margin in saved.margins for name in margin.variables]
        is_valid = names == saved.variables == list(saved.ranges) and not groups
        check(is_valid, f"the margins, variables and ranges of {saved.text} differ")
        sizes = tuple(margin.size for margin in saved.margins)
        margins = tuple(
            Margin(tuple(margin.variables), _get_kind(margin.basis), margin.size, ())
            for margin in saved.margins
        )
    else:
        check(groups or saved.ranges, f"{saved.text} reads no variable")
        sizes = (math.prod(map(len, groups.values())),)
        margins = (Margin(tuple(saved.variables), RANDOM, None, ()),)
    fixed = not any(block.penalties.shape[0] for block in saved.blocks)
    return Smooth(
        spec=SmoothSpec(
            function=saved.function, text=saved.text, margins=margins, by=saved.by, fixed=fixed
        ),
        bases=tuple(map(_read_basis, saved.margins)),
        sizes=sizes,
        bounds={name: np.array(ends) for name, ends in saved.ranges.items()},
        groups=groups,
        by_levels=(variables[saved.by].levels or ()) if saved.by else (),
    )


def _get_kind(basis: schema.SmoothBasis) -> str:
    return "ps" if isinstance(basis, schema.PSplineBasis) else basis.kind


def _read_basis(margin: schema.Margin) -> Basis:
    saved, dimension = margin.basis, len(margin.variables)
    if isinstance(saved, schema.ThinPlateBasis):
        return _read_thin_plate(saved, dimension, margin.size)
    knots = read_knots(saved.knots, allow_ties=False)
    size = len(knots) - (saved.degree + 1 if isinstance(saved, schema.PSplineBasis) else 0)
    check(
        dimension == 1 and size == margin.size, f"a spline's knots do not give size {margin.size}"
    )
    if isinstance(saved, schema.CubicSplineBasis):
        return _CUBIC_CLASSES[saved.kind](knots=knots)
    check(size > saved.degree, f"a P-spline of degree {saved.degree} has size {size}")
    return splines.PSpline(knots=knots, degree=saved.degree, differences=saved.difference_order)


def _read_thin_plate(saved: schema.ThinPlateBasis, dimension: int, size: int) -> Basis:
    polynomial_count = math.comb(saved.order + dimension - 1, dimension)
    is_valid = 2 * saved.order > dimension and polynomial_count < min(size, MAX_SIZE // 2)
    check(is_valid, f"a thin plate in {dimension} variables cannot have order {saved.order}")
    check(not saved.grid or len(saved.grid) == dimension == 2, "a grid needs two variables")
    radial_count, knot_counts = size - polynomial_count, range(1, thin_plate.MAX_CENTRES + 1)
    knots = decode_matrix("thin-plate knots", saved.knots, knot_counts, dimension)
    return (thin_plate.ThinPlate if saved.kind == "tp" else thin_plate.ShrunkThinPlate)(
        shift=decode_vector("thin-plate center", saved.center, dimension),
        centres=knots,
        order=saved.order,
        radial_coefficients=decode_matrix(
            "radial", saved.radial_coefficients, len(knots), radial_count
        ),
        polynomial_scales=decode_vector("scales", saved.polynomial_scales, polynomial_count),
        penalty_factor=decode_matrix("penalty_factor", saved.penalty_factor, radial_count, size),
        grid=tuple(read_knots(breaks, allow_ties=False) for breaks in saved.grid),
    )


def _read_coordinates(saved: schema.SmoothBlock, smooth: Smooth, column_count: int) -> Coordinates:
    sizes = range(math.prod(smooth.sizes) + 1)
    penalties = decode_matrix("penalties", saved.penalties, range(len(smooth.sizes) + 2), sizes)
    size = penalties.shape[1]
    check((penalties >= 0).all(), f"{saved.name} has a negative penalty")
    if smooth.spec.is_random:
        indices = require_value("level_indices", saved.level_indices)
        check(len(indices) == size, f"{saved.name} has {len(indices)} levels, expected {size}")
        mapping = decode_indices("level_indices", indices, smooth.sizes[0])
        return Coordinates(mapping=mapping, natural=None, penalties=penalties)
    to_basis = require_value("to_basis", saved.to_basis)
    from_constrained = require_value("from_constrained", saved.from_constrained)
    return Coordinates(
        mapping=decode_matrix("to_basis", to_basis, column_count, size),
        natural=decode_matrix("from_constrained", from_constrained, size, sizes[1:]),
        penalties=penalties,
    )
