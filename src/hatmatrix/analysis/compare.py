"""Models compared by cross-validation, on the same rows and folds."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import hatmatrix
from hatmatrix.analysis import fold_schemes, metrics
from hatmatrix.analysis.candidate_models import (
    ModelCall,
    ModelSpec,
    ModelSpecs,
    SkippedModel,
    accepts_folds,
    build_candidates,
    build_model_call,
    get_base_family,
    get_scoring_distribution,
)
from hatmatrix.analysis.dataset import Dataset, build_linear_frame, collect_dataset
from hatmatrix.analysis.fold_scoring import cross_validate
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.types import ColumnLike, DataFrame, Folds, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.frame_builder import WEIGHTS
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_keywords
from hatmatrix.families.family import get_family
from hatmatrix.formula.parser import build_name, format_expression
from hatmatrix.formula.terms import parse_formula
from hatmatrix.models.fit import Fit
from hatmatrix.models.generalized.response import check_response
from hatmatrix.reporting.tables import Table, convert_to_frame, list_records

_CLUSTER, _TIME = "(cluster)", "(time)"


@check_keywords
def compare(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    link: str | None = None,
    power: float | None = None,
    models: ModelSpecs | None = None,
    folds: Folds = 10,
    cluster: ColumnLike | None = None,
    time: ColumnLike | None = None,
    seed: int = 0,
    weights: Weights = None,
    missing: str = "drop",
) -> DataFrame:
    """Compare models by their error on held-out rows, with all tuning redone inside each fold.

    The table has a row per model, least error first: `model, rmse, std_error, size, recommended,
    remark`. `size` counts the slopes used. The recommended model is the smallest of those within
    one standard error of the best. The binomial family has `log_loss` in place of `rmse`, with
    `auc` beside it, and the other families have the mean `deviance`.

    Parameters
    ----------
    formula
        A formula such as "y ~ x + g", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    family
        The distribution of the response, as for `glm`. A binary response gets stratified folds.
    link
        The link function, as for `glm`.
    power
        For the Tweedie family, the power of the mean to which the variance is proportional.
    models
        Some of "mean", "ols", "glm", "stepwise", "lasso", "ridge", "elastic_net", "pcr", "pls",
        "gam" and "random_forest"; by default those that suit the family, without "mean". In Python
        also scikit-learn estimators and hatmatrix functions, in a list or in a dict by name.
    folds
        The number of folds, or each row's group as a column name or an array. Tuning inside a
        fold then splits no group either. In Python also a scikit-learn splitter or (train, test)
        index pairs.
    cluster
        Labels of groups that no fold may split, as a column name or an array.
    time
        Numbers or dates, as a column name or an array. Each fold then tests on a period in the
        later half of the times, and trains and tunes on the rows before that period.
    seed
        The seed of the random assignment of rows to folds.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out the rows with a missing value; "error" refuses them.

    Examples
    --------
    >>> table = hm.compare("accel ~ times", "examples/mcycle.csv", models=["ols", "gam"])
    >>> table.filter("recommended")["model"].to_list()
    ['gam']
    """
    comparison = run_comparison(
        formula,
        data,
        family=family,
        link=link,
        power=power,
        models=models,
        folds=folds,
        cluster=cluster,
        time=time,
        seed=seed,
        weights=weights,
        missing=missing,
    )
    return convert_to_frame(comparison.table, comparison.frame.source.is_pandas)


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison:
    """The table of `compare`, and what is needed to fit one of its built-in models to all rows.

    `response` is the formula's left side as written, and `weights` a column of `frame.source`.
    """

    table: Table
    skipped_models: list[str]
    frame: ModelFrame
    dataset: Dataset
    response: str
    weights: str | None
    seed: int

    @property
    def metric(self) -> str:
        return metrics.get_metric_name(get_scoring_distribution(self.dataset))

    @property
    def rows(self) -> list[dict[str, Any]]:
        return list_records(self.table)

    @property
    def recommended(self) -> dict[str, Any]:
        return next(row for row in self.rows if row["recommended"])

    @property
    def fold_scheme(self) -> fold_schemes.FoldScheme:
        return self.dataset.fold_scheme

    @property
    def fold_count(self) -> int:
        return int(np.count_nonzero(self.dataset.test_row_counts))

    def get_row(self, model: str) -> dict[str, Any] | None:
        """Return the row of `model`, or None if it was not fitted."""
        rows = (row for row in self.rows if row["model"] == model)
        return next((row for row in rows if math.isfinite(row[self.metric])), None)

    def build_call(self, model: str) -> ModelCall:
        call = build_model_call(model, self.dataset, self.seed)
        assert self.dataset.design.response
        right_side = call.formula.removeprefix(format_expression(self.dataset.design.response))
        return call._replace(formula=self.response + right_side)

    def refit(self, model: str | None = None) -> Fit:
        """Fit `model`, by default the recommended one, to all rows, tuned under the fold scheme."""
        name, formula, options = self.build_call(model or self.recommended["model"])
        function, dataset, source = getattr(hatmatrix, name), self.dataset, self.frame.source
        if dataset.fold_scheme != "random" and accepts_folds(function):
            folds, positions = dataset.assign_inner_folds(), dataset.positions
            if isinstance(folds, list):
                options["folds"] = [(positions[train], positions[test]) for train, test in folds]
            elif isinstance(folds, np.ndarray):
                row_count = source.row_count or source.reduce(lambda c: c.size, int.__add__, 2**16)
                options["folds"] = np.full(row_count, np.nan)
                options["folds"][positions] = folds
        return function(formula, source, weights=self.weights, **options)


def run_comparison(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    link: str | None = None,
    power: float | None = None,
    models: ModelSpecs | None = None,
    folds: Folds = 10,
    cluster: ColumnLike | None = None,
    time: ColumnLike | None = None,
    seed: int = 0,
    weights: Weights = None,
    missing: str = "drop",
    max_rows: int | None = None,
    baseline: bool = False,
    extra_models: Mapping[str, ModelSpec] | None = None,
) -> Comparison:
    """As `compare`. It scores a sample of at most `max_rows` rows. `baseline` adds "mean" to
    `models`, and `extra_models` adds others."""
    if (cluster is not None) + (time is not None) + (not isinstance(folds, numbers.Real)) > 1:
        raise HatmatrixError(
            "cluster, time and a folds that is not a number each define the folds. Pass only one."
        )
    chosen = get_family(family, link, power=power)
    distribution = chosen.distribution
    frame, additive_formula = build_linear_frame(
        formula,
        data,
        distribution,
        weights=weights,
        missing=missing,
        folds=folds,
        labels={} if cluster is None else {_CLUSTER: cluster},
        auxiliary={_TIME: build_name(time)} if isinstance(time, str) else None,
    )
    dataset = collect_dataset(frame, additive_formula, folds, seed)
    if (distribution.name, chosen.link.name) != ("gaussian", "identity"):
        frame.collect_arrays(lambda batch: {"y": check_response(batch, distribution)})
        options = {"family": family.lower(), "link": link, "power": power}
        options = {name: value for name, value in options.items() if value is not None}
        dataset = replace(dataset, family_options=options)
    if isinstance(folds, numbers.Real):
        dataset = _assign_folds(dataset, frame, int(folds), time, seed)
    candidates = build_candidates(["mean"], dataset, seed) if baseline else {}
    candidates |= build_candidates(models, dataset, seed)
    candidates |= build_candidates(extra_models, dataset, seed) if extra_models else {}
    is_text = isinstance(formula, str)
    parsed = parse_formula(str(formula), tuple(frame.source.names)) if is_text else None
    response = (parsed or dataset.design.formula).response
    assert response
    return Comparison(
        table=cross_validate(dataset.sample_rows(max_rows or len(dataset), seed), candidates),
        skipped_models=[name for name, c in candidates.items() if isinstance(c, SkippedModel)],
        frame=frame,
        dataset=dataset,
        response=format_expression(response),
        weights=weights if weights is None or isinstance(weights, str) else WEIGHTS,
        seed=seed,
    )


def _assign_folds(
    dataset: Dataset, frame: ModelFrame, fold_count: int, time: ColumnLike | None, seed: int
) -> Dataset:
    """Replace random folds by forward, grouped or stratified ones, where those apply."""
    if time is not None:
        times = _collect_times(frame, dataset.positions, time)
        periods, splits = fold_schemes.assign_forward_folds(times, fold_count)
        return replace(dataset, folds=periods, splits=splits, times=times, fold_scheme="forward")
    if _CLUSTER in frame.variables.auxiliary:
        codes = frame.collect_arrays(lambda batch: {"codes": batch.extras[_CLUSTER].codes})["codes"]
        folds = fold_schemes.assign_grouped_folds(codes, fold_count, seed)
        return replace(dataset, folds=folds, fold_scheme="grouped")
    if get_base_family(dataset) == "binomial" and np.isin(dataset.y, (0, 1)).all():
        folds = fold_schemes.assign_stratified_folds(dataset.y, fold_count, seed)
        return replace(dataset, folds=folds, fold_scheme="stratified")
    return dataset


def _collect_times(frame: ModelFrame, positions: Ints, time: ColumnLike) -> Floats:
    if isinstance(time, str):
        if frame.variables.auxiliary[_TIME].levels is not None:
            raise HatmatrixError(f"time={time!r} must be a column of numbers or dates.")
        return frame.collect_arrays(lambda batch: {"time": batch.extras[_TIME]})["time"]
    times, row_count = np.asarray(time), frame.source.row_count
    is_valid = times.ndim == 1 and times.dtype.kind in "iufM" and len(times) > positions[-1]
    if not is_valid or row_count not in (None, len(times)) or np.isnan(times[positions]).any():
        raise HatmatrixError(
            f"time must have a number or date for each row, but it is {times.dtype} with shape "
            f"{times.shape}, or has missing values."
        )
    return times[positions]
