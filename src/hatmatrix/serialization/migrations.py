"""Convert a document of format 1 to format 2. No model class is imported.

Format 1 was a dump of the classes of release 0.1.0, so the names on the right are theirs.
"""

import itertools
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from hatmatrix.serialization.matrices import check, encode_matrix
from hatmatrix.serialization.schema import design, encode_record, model, predictor, tuning

_MODEL_TYPES: dict[str, model.ModelType] = {
    "LinearFit": "ols",
    "GlsFit": "gls",
    "BoxCoxFit": "boxcox",
    "StepwiseFit": "stepwise",
    "BestSubsetsFit": "best_subsets",
    "PolynomialFit": "polynomial",
    "RegressionSplineFit": "regression_spline",
    "RidgeFit": "ridge",
    "PCRFit": "pcr",
    "LassoFit": "lasso",
    "ElasticNetFit": "elastic_net",
    "PenaltyPath": "penalty_path",
    "SmoothingSplineFit": "smoothing_spline",
    "LocalPolynomialFit": "local_polynomial",
    "LoessFit": "loess",
    "AdditiveFit": "gam",
}
_RENAMED_FUNCTIONS = {"%in%": ".in_labels", "==": ".equal_labels", "round": ".round_scaled"}
_CUBIC_KINDS: dict[str, predictor.CubicSplineKind] = {
    "CubicSpline": "cr",
    "ShrunkSpline": "cs",
    "CyclicSpline": "cc",
}
_THIN_PLATE_KINDS: dict[str, predictor.ThinPlateKind] = {"ThinPlate": "tp", "ShrunkThinPlate": "ts"}


class _Record(dict[str, Any]):
    """The fields of a format-1 record as attributes, with its class under `record`."""

    def __getattr__(self, name: str) -> Any:
        return self[name]


def _decode(value: Any) -> Any:
    """Remove the type tags. Vectors and tuples become lists, and matrices become arrays."""
    match value:
        case list(items) | {"list": list(items)}:
            return [_decode(item) for item in items]
        case {"record": str(name), "fields": dict(fields)}:
            return _Record({key: _decode(item) for key, item in fields.items()}, record=name)
        case {"array": dtype, "shape": [_], "values": list(values)}:
            return list(map(float, values)) if dtype == "float64" else values
        case {"array": _, "shape": [rows, columns], "order": order, "values": list(values)}:
            check(0 <= rows <= 2**24 and 0 <= columns <= 2**24, "a matrix has an invalid shape")
            return np.array(values, dtype=float).reshape((rows, columns), order=order)
        case {"scalar": "float64", "value": number} | {"float": number}:
            return float(number)
        case {"scalar": _, "value": bool(number) | int(number) | float(number)}:
            return number
        case {"dict": list(pairs)}:
            return dict(_decode(pairs))
        case dict():
            raise ValueError(f"an object with the keys {list(value)[:4]} is not part of format 1")
    return value


def migrate_format_1(parts: dict[str, Any]) -> dict[str, Any]:
    fit = _decode(parts["model"])
    check(fit.record in _MODEL_TYPES, f"{fit.record!r} is not a type of model")
    covariance, search = _convert_covariance(fit), _convert_tuning(fit)
    converted = model.Model(
        model_type=_MODEL_TYPES[fit.record],
        formula=fit.design.formula.text,
        design=_convert_design(fit.design, fit.is_pandas),
        family=_convert_family(fit),
        predictor=_convert_predictor(fit),
        covariance=covariance,
        statistics=replace(_convert_statistics(fit), tuning=search),
        diagnostics=_convert_diagnostics(fit),
    )
    return encode_record(converted)


def _find_true(mask: list[bool] | None) -> list[int]:
    return [index for index, is_set in enumerate(mask or ()) if is_set]


def _make_key(node: Any) -> Any:
    """A hashable value that is equal for two expressions that differ only in their text."""
    if isinstance(node, dict):
        return tuple(_make_key(value) for key, value in sorted(node.items()) if key != "text")
    return tuple(map(_make_key, node)) if isinstance(node, list) else node


def _convert_design(old: _Record, is_pandas: bool = False) -> design.Design:
    indices: dict[Any, int] = {}
    converted = design.Design(
        column_names=[],
        intercept=old.formula.intercept,
        variables=[_convert_variable(variable) for variable in old.variables],
        terms=[
            [indices.setdefault(_make_key(node), len(indices)) for node in term]
            for term in old.formula.terms
        ],
        response=old.response and _convert_expression(old.response),
        offsets=[_convert_expression(offset) for offset in old.offsets],
        smooth_variables={name: _convert_variable(extra) for name, extra in old.extras.items()},
        units=old.units,
        table_library="pandas" if is_pandas else "polars",
    )
    converted = msgspec.convert(encode_record(converted), design.Design, strict=False)
    design.count_columns(converted)
    names = ["Intercept"] * converted.intercept
    for term, counts in zip(converted.terms, design.count_term_columns(converted), strict=True):
        variables = [converted.variables[index] for index in term]
        labels = list(map(_list_column_labels, variables, counts, strict=True))
        names += [":".join(parts[::-1]) for parts in itertools.product(*labels[::-1])]
    return replace(converted, column_names=names)


def _list_column_labels(variable: design.Variable, count: int) -> list[str]:
    text, levels = variable.expression.text, variable.levels
    if levels is not None:
        return [f"{text}[{level}]" for level in levels[len(levels) - count :]]
    return [f"{text}[{index + 1}]" for index in range(count)] if count > 1 else [text]


def _convert_variable(old: _Record) -> design.Variable:
    return design.Variable(_convert_expression(old.node), old.levels, old.width)


def _convert_expression(old: _Record) -> design.Expression:
    match old.record:
        case "Name":
            return design.Column(old.name)
        case "Literal" if isinstance(old.value, bool):
            return design.Constant(old.text, logical=old.value)
        case "Literal" if isinstance(old.value, float):
            return design.Constant(old.text, number=old.value)
        case "Literal":
            return design.Constant(old.text, string=old.value)
        case "Sum":
            operands = map(_convert_expression, old.parts)
            return design.Sum(old.text, list(zip(old.signs, operands, strict=True)))
        case "Learned":
            argument = _convert_expression(old.args[0])
            return design.Transform(old.text, old.function, argument, _convert_basis(old.basis))
    arguments = [_convert_expression(argument) for argument in old.args]
    keywords = {name: _convert_expression(value) for name, value in old.keywords}
    return _preserve_semantics(design.Call(old.text, old.function, arguments, keywords))


def _preserve_semantics(call: design.Call) -> design.Expression:
    """An expression with the values that the call had before the language took R's semantics."""

    def wrap(function: str, inner: design.Expression) -> design.Call:
        return design.Call(inner.text, function, [inner])

    match call.function:
        case "&":
            return wrap("as.logical", replace(call, function="*"))
        case "|":
            total = design.Sum(call.text, [(1, wrap("abs", side)) for side in call.arguments])
            return wrap("as.logical", total)
        case "!=":
            return wrap("!", replace(call, function=".equal_labels"))
        case "<" | "<=" | ">" | ">=":
            return replace(call, arguments=[wrap("as.numeric", side) for side in call.arguments])
    return replace(call, function=_RENAMED_FUNCTIONS.get(call.function, call.function))


def _convert_basis(old: _Record) -> design.Basis:
    match old.record:
        case "RawPowers":
            return design.RawPolynomial(old.degree)
        case "OrthogonalPowers":
            return design.OrthogonalPolynomial(old.centre, old.diagonal, old.lengths)
        case "BSpline":
            return design.BSpline(old.breaks, old.degree, old.intercept)
        case "NaturalSpline":
            return design.NaturalSpline(old.breaks, old.intercept)
        case "TruncatedPowers":
            return design.TruncatedPowerSpline(old.knots, old.degree)
        case "Intervals":
            return design.Bins(old.breaks, old.labels, old.right, old.include_lowest)
        case "Scaled":
            return design.Standardization(old.centre, old.scale)
    return design.BoxCox(old.power, old.unit)


def _convert_family(fit: _Record) -> model.Family:
    if fit.record == "AdditiveFit":
        return model.Family(fit.family, fit.link, fit.scale, fit.is_binary)
    errors: model.ErrorStructure | None = None
    if fit.get("known"):
        errors = model.KnownCovariance(fit.known.common_variance)
    elif old := fit.get("variance"):
        errors = model.LogLinearVariance(
            formula=old.design.formula.text,
            design=_convert_design(old.design),
            center=old.log_variance.shift[:-1],
            coefficients=old.log_variance.shifted_coef,
            parameter_count=old.rank,
        )
    elif fit.record == "GlsFit":
        errors = model.Ar1Errors(fit.rho)
    return model.Family("gaussian", "identity", errors=errors)


def _convert_predictor(fit: _Record) -> predictor.Predictor:
    if fit.record == "AdditiveFit":
        return _convert_additive_predictor(fit)
    if fit.record == "PenaltyPath":
        return _convert_path(fit)
    if "units" in fit:
        return _convert_smoother(fit)
    old, null_space = fit.solution, None
    if "moments" not in fit and (aliased := _find_true(old.aliased)):
        null_space = predictor.NullSpace(aliased, encode_matrix(old.null_space), old.null_tolerance)
    return predictor.LinearPredictor(old.coef, old.shift, sum(old.shifted_coef[:1]), null_space)


def _convert_path(fit: _Record) -> predictor.CoefficientPath:
    penalties, coefficients = fit.solutions.penalties, encode_matrix(fit.solutions.coef)
    return predictor.CoefficientPath(fit.mix, penalties, coefficients, fit.scale, fit.optimality)


def _convert_smoother(fit: _Record) -> predictor.Predictor:
    units, old = fit.units, fit.get("spline") or fit.get("curve") or fit.loess
    scaling = predictor.Scaling(units.origin, units.scale, units.level, units.mean_weight)
    rows = old.get("data", old)
    data = encode_matrix(np.vstack([np.transpose(rows.x), rows.y, rows.weights]))
    if fit.record == "SmoothingSplineFit":
        return predictor.SmoothingSpline(scaling, data, old.smoothing)
    if fit.record == "LoessFit":
        return predictor.Loess(scaling, data, old.degree, old.span, old.robust)
    power = old.power if old.exponent else None
    return predictor.KernelRegression(scaling, data, old.degree, old.width, power)


def _convert_additive_predictor(fit: _Record) -> predictor.AdditivePredictor:
    parametric = fit.matrix.ordinary
    blocks: list[list[predictor.SmoothBlock]] = [[] for _ in fit.matrix.smooths]
    for term in fit.matrix.terms:
        blocks[term.smooth].append(_convert_smooth_block(term))
    return predictor.AdditivePredictor(
        coefficients=fit.parameters,
        center=parametric.shift[:-1],
        whitening=encode_matrix(parametric.whitening),
        indicator_columns=parametric.sparse,
        smooths=list(map(_convert_smooth, fit.matrix.smooths, blocks, strict=True)),
        cross_products=parametric.moments and _convert_moments(parametric.moments),
        cross_product_center=parametric.moments.shift if parametric.moments else [],
    )


def _convert_smooth(old: _Record, blocks: list[predictor.SmoothBlock]) -> predictor.Smooth:
    request = old.request
    return predictor.Smooth(
        text=request.text,
        function=request.function,
        variables=[name for margin in request.margins for name in margin.variables],
        ranges=old.bounds,
        blocks=blocks,
        margins=[
            predictor.Margin(margin.variables, size, _convert_smooth_basis(basis))
            for margin, size, basis in zip(request.margins, old.sizes, old.bases, strict=False)
        ],
        groups=list(old.groups),
        by=request.by,
    )


def _convert_smooth_block(term: _Record) -> predictor.SmoothBlock:
    old = term.coordinates
    block = predictor.SmoothBlock(term.name, encode_matrix(old.penalties))
    block = replace(block, by_level=term.level, confounded_count=term.overlap)
    if old.natural is None:
        return replace(block, level_indices=old.mapping)
    to_basis, from_constrained = encode_matrix(old.mapping), encode_matrix(old.natural)
    return replace(block, to_basis=to_basis, from_constrained=from_constrained)


def _convert_smooth_basis(old: _Record) -> predictor.SmoothBasis:
    if old.record in _CUBIC_KINDS:
        return predictor.CubicSplineBasis(old.knots, _CUBIC_KINDS[old.record])
    if old.record == "PSpline":
        return predictor.PSplineBasis(old.knots, old.degree, old.differences)
    return predictor.ThinPlateBasis(
        kind=_THIN_PLATE_KINDS[old.record],
        center=old.shift,
        knots=encode_matrix(old.centres),
        order=old.order,
        radial_coefficients=encode_matrix(old.mixing),
        polynomial_scales=old.polynomial_scales,
        penalty_factor=encode_matrix(old.root),
        grid=old.grid,
    )


def _convert_moments(old: _Record) -> predictor.CrossProductFactor:
    matrices = encode_matrix(old.root), encode_matrix(old.directions)
    return predictor.CrossProductFactor(*matrices, old.resolution.noise, old.resolution.floor)


def _convert_covariance(fit: _Record) -> predictor.Covariance | None:
    match fit.record:
        case "AdditiveFit":
            return predictor.PenalizedCovariance(encode_matrix(fit.gram), fit.log_smoothing)
        case "LassoFit" | "ElasticNetFit":
            return predictor.PredictionErrorVariance(fit.new_variance)
        case "RidgeFit" if fit.k:
            return predictor.RidgeCovariance(includes_bias=False)
        case "RidgeFit" | "PCRFit":
            first_row = fit.solution.shifted_spread[0].tolist()
            return predictor.FactoredCovariance(encode_matrix(fit.solution.spread), first_row)
    if "moments" not in fit:
        return None
    constraints, sandwich = None, None
    if old := fit.constraints:
        rows = _find_true(old.is_bound), _find_true(fit.active)
        constraints = predictor.Constraints(encode_matrix(old.system), *rows)
    if old := fit.sandwich:
        sandwich = predictor.Sandwich(
            old.kind, encode_matrix(old.root), old.df, old.clusters, old.lags, old.prewhitened
        )
    return predictor.LeastSquaresCovariance(_convert_moments(fit.moments), constraints, sandwich)


def _convert_statistics(fit: _Record) -> model.Statistics:
    figures: dict[str, Any] = {}
    if fit.record == "AdditiveFit":
        figures = {name: fit[name] for name in ("deviance", "null_deviance", "log_likelihood")}
    elif "moments" in fit:
        figures = {"log_weight_sum": fit.moments.log_weight, "deviance": fit.solution.rss}
    elif "solution" in fit:
        figures = {"deviance": fit.solution.rss, "null_deviance": fit.total}
        figures |= {"df_model": fit.df_model, "df_residual": fit.df_residual}
    elif "units" in fit:
        figures = {"log_weight_sum": fit.units.log_weight, "null_deviance": fit.units.total_ss}
    if "totals" in fit:
        figures |= {"deviance": fit.totals.rss, "df_model": fit.totals.df}
    return model.Statistics(fit.n, fit.n_dropped, fit.weighted, **figures)


def _convert_scores(old: _Record) -> tuning.CrossValidation:
    return tuning.CrossValidation(old.error, old.std_error)


def _convert_tuning(fit: _Record) -> tuning.Tuning | None:
    search = fit.get("search")
    match fit.record:
        case "StepwiseFit":
            rows = zip(*(fit.history[name] for name in tuning.STEP_COLUMNS), strict=True)
            return tuning.StepwiseSearch(fit.criterion, [tuning.Step(*row) for row in rows])
        case "BestSubsetsFit":
            rows = zip(*(fit.best[name] for name in tuning.SUBSET_COLUMNS), strict=True)
            return tuning.SubsetSearch(fit.criterion, fit.size, [tuning.Subset(*r) for r in rows])
        case "BoxCoxFit" if search:
            profile = search.powers, search.log_likelihood, search.interval
            return tuning.BoxCoxProfile(*profile, fit.log_jacobian)
        case "PolynomialFit" | "RegressionSplineFit" if search:
            return tuning.BasisSizeSearch(search.sizes, _convert_scores(search.scores))
        case "RidgeFit":
            return _convert_ridge_tuning(fit)
        case "PCRFit":
            scores = fit.scores and _convert_scores(fit.scores)
            return tuning.ComponentTuning(fit.components, fit.variance_shares, scores)
        case "LassoFit" | "ElasticNetFit":
            return _convert_elastic_net_tuning(fit)
        case "AdditiveFit":
            return tuning.SmoothingParameterSearch(fit.method, encode_matrix(fit.curvature))
    if not search:
        return None
    return tuning.SmoothnessSearch(search.criterion, search["values"], search.scores, search.df)


def _convert_ridge_tuning(fit: _Record) -> tuning.RidgeTuning:
    old = fit.spectrum
    return tuning.RidgeTuning(
        penalty=fit.k,
        rule=fit.rule,
        penalties_by_rule=fit.known_rules,
        total_weight=old.weight,
        center=old.shift,
        center_residual=old.offset,
        column_norms=old.lengths,
        decomposition=tuning.Svd(old["values"], encode_matrix(old.vectors), old.target),
        minimum_rss=old.least_rss,
    )


def _convert_elastic_net_tuning(fit: _Record) -> tuning.ElasticNetTuning:
    converted = tuning.ElasticNetTuning(fit.penalty, fit.scale_y, _convert_path(fit))
    if (old := fit.tuning) is None:
        return converted
    scores = old.search.scores
    candidates = [
        tuning.MixCandidate(
            mix=mix,
            penalties=old.search.penalties[row].tolist(),
            nonzero_counts=old.nonzero[row].astype(int).tolist(),
            cross_validation=tuning.CrossValidation(
                scores.error[row].tolist(), scores.std_error[row].tolist()
            ),
        )
        for row, mix in enumerate(old.mixes)
    ]
    return replace(converted, rule=old.rule, candidates=candidates)


def _convert_diagnostics(fit: _Record) -> model.Diagnostics:
    summary, domain = fit.remembered, fit.remembered.extent
    notes = [model.Note(model.TEXT_NOTE, {"text": text}) for text in summary.notes]
    for old in summary.findings:
        lists = {name: old[name] for name in ("columns", "equations", "rows") if old[name]}
        positions = {"positions": list(map(str, old.positions))} if old.positions else {}
        notes.append(model.Note(old.kind, old.figures | lists | positions))
    ranges = {
        name: design.InputRange(old.low, old.high, old.total, old.count, old.has_interior)
        for name, old in domain.spans.items()
    }
    return model.Diagnostics(
        notes=notes,
        domain=model.TrainingDomain(ranges, domain.labels, domain.leverage),
        converged=fit.get("converged", True),
        separating_terms=fit.get("separating", []),
    )
