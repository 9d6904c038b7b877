"""Write a generalized additive model."""

from typing import cast

import numpy as np
from msgspec.structs import replace

from hatmatrix.design.smooths import splines, thin_plate
from hatmatrix.design.smooths.basis import Basis
from hatmatrix.design.smooths.model_matrix import Term
from hatmatrix.design.smooths.smooth import Smooth
from hatmatrix.families.links import LINKS
from hatmatrix.models.additive.fit import AdditiveFit
from hatmatrix.serialization.matrices import encode_matrix
from hatmatrix.serialization.schema import predictor as schema
from hatmatrix.serialization.schema.model import Family, Model
from hatmatrix.serialization.schema.tuning import SmoothingParameterSearch
from hatmatrix.serialization.writer import common
from hatmatrix.serialization.writer.design import (
    find_column_levels,
    make_unsupported_error,
    write_cross_products,
    write_design,
)
from hatmatrix.serialization.writer.linear import write_sandwich

# Keyed by exact class, because a user's subclass may evaluate differently.
_CUBIC_KINDS: dict[type, schema.CubicSplineKind] = {
    splines.CubicSpline: "cr",
    splines.ShrunkSpline: "cs",
    splines.CyclicSpline: "cc",
}
_THIN_PLATE_KINDS: dict[type, schema.ThinPlateKind] = {
    thin_plate.ThinPlate: "tp",
    thin_plate.ShrunkThinPlate: "ts",
}


def write_additive(fit: AdditiveFit) -> Model:
    matrix, posterior, summary = fit.predictor.matrix, fit.predictor.posterior, fit.fit_summary
    design, parametric = write_design(fit.design, fit.training.is_pandas), matrix.parametric
    distribution, link = fit.predictor.family.distribution, fit.predictor.link
    if type(link) is not type(LINKS.get(link.name)):
        raise make_unsupported_error(link)
    moments = parametric.moments
    predictor = schema.AdditivePredictor(
        coefficients=posterior.coef.tolist(),
        center=parametric.shift[:-1].tolist(),
        whitening=encode_matrix(parametric.whitening),
        indicator_columns=parametric.sparse.tolist(),
        smooths=[
            _write_smooth(smooth, [term for term in matrix.terms if term.smooth == index])
            for index, smooth in enumerate(matrix.smooths)
        ],
        cross_products=write_cross_products(moments, find_column_levels(design))
        if moments
        else None,
        cross_product_center=moments.shift.tolist() if moments else [],
    )
    statistics = replace(
        common.write_row_counts(fit),
        deviance=summary.deviance,
        null_deviance=summary.null_deviance,
        log_likelihood=summary.log_likelihood,
        tuning=SmoothingParameterSearch(
            "gcv" if summary.method == "gcv" else "reml",
            encode_matrix(summary.criterion_hessian),
            summary.is_theta_estimated,
        ),
    )
    diagnostics = replace(
        common.write_diagnostics(fit),
        converged=fit.converged,
        separating_terms=list(summary.separating_terms),
    )
    return Model(
        model_type="gam",
        formula=fit.formula,
        design=design,
        family=Family(
            distribution.name,
            link.name,
            posterior.scale,
            bool(summary.is_binary),
            theta=fit.theta,
            power=vars(distribution).get("power"),
        ),
        predictor=predictor,
        covariance=schema.PenalizedCovariance(
            encode_matrix(posterior.gram),
            fit.predictor.log_smoothing.tolist(),
            write_sandwich(fit.predictor.robust, np.full(matrix.size, -1)),
        ),
        statistics=statistics,
        diagnostics=diagnostics,
    )


def _write_smooth(smooth: Smooth, terms: list[Term]) -> schema.Smooth:
    spec = smooth.spec
    margins = [
        schema.Margin(list(margin.variables), size, _write_basis(basis))
        for margin, size, basis in zip(spec.margins, smooth.sizes, smooth.bases, strict=False)
    ]
    return schema.Smooth(
        text=spec.text,
        function=cast(schema.SmoothFunction, spec.function),
        variables=list(spec.variables),
        ranges={name: (low, high) for name, (low, high) in smooth.bounds.items()},
        blocks=[_write_block(term) for term in terms],
        margins=margins,
        groups=list(smooth.groups),
        by=spec.by,
    )


def _write_block(term: Term) -> schema.SmoothBlock:
    mapping, natural = term.coordinates.mapping, term.coordinates.natural
    return schema.SmoothBlock(
        name=term.name,
        penalties=encode_matrix(term.coordinates.penalties),
        to_basis=None if natural is None else encode_matrix(mapping.astype(float, copy=False)),
        from_constrained=None if natural is None else encode_matrix(natural),
        level_indices=mapping.astype(int).tolist() if natural is None else None,
        by_level=term.level,
        confounded_count=term.aliased_count,
    )


def _write_basis(basis: Basis) -> schema.SmoothBasis:
    match basis:
        case splines.CubicSpline() if type(basis) in _CUBIC_KINDS:
            return schema.CubicSplineBasis(basis.knots.tolist(), _CUBIC_KINDS[type(basis)])
        case splines.PSpline() if type(basis) is splines.PSpline:
            return schema.PSplineBasis(basis.knots.tolist(), basis.degree, basis.differences)
        case thin_plate.ThinPlate() if type(basis) in _THIN_PLATE_KINDS:
            return schema.ThinPlateBasis(
                kind=_THIN_PLATE_KINDS[type(basis)],
                center=basis.shift.tolist(),
                knots=encode_matrix(basis.centres),
                order=basis.order,
                radial_coefficients=encode_matrix(basis.radial_coefficients),
                polynomial_scales=basis.polynomial_scales.tolist(),
                penalty_factor=encode_matrix(basis.penalty_factor),
                grid=[breaks.tolist() for breaks in basis.grid],
            )
    raise make_unsupported_error(basis)
