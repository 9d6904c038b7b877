"""The cross-validation of a report's final model against other models."""

import math
import numbers
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

import hatmatrix
from hatmatrix.analysis.compare import Comparison, run_comparison
from hatmatrix.analysis.final_model import FinalModel
from hatmatrix.analysis.model_spec import ModelCall
from hatmatrix.errors import HatmatrixError, check_count
from hatmatrix.formula.terms import format_formula
from hatmatrix.models.fit import Fit

FINAL, MEAN = "final", "mean"
MAX_COMPARISON_ROWS = 20_000
_MIN_COMPARISON_ROWS, _MIN_FORWARD_ROWS = 8, 20
_MIN_ROWS_FOR_FIVE_FOLDS = 1000
_FORWARD_FOLD_COUNT = 5
#: Another model replaces the final one only if its error is lower by this proportion too.
_MIN_IMPROVEMENT = 0.02


@dataclass(frozen=True, eq=False)
class Validation:
    model: FinalModel
    seed: int

    @cached_property
    def scheme(self) -> str:
        """How the rows are split: a key of the table `scheme`."""
        model, folds = self.model, self.model.profile.folds
        if not (folds is None or isinstance(folds, numbers.Real)):
            return "given"
        if model.spec.cluster:
            return "grouped"
        if len(model.rows) >= _MIN_FORWARD_ROWS and (
            model.profile.time or model.spec.covariance == "ar1"
        ):
            return "forward"
        if model.autocorrelation:
            return "blocks"
        return "stratified" if model.profile.response_kind == "binary" else "random"

    @cached_property
    def fold_count(self) -> int:
        if isinstance(folds := self.model.profile.folds, numbers.Real):
            return check_count("folds", folds, least=2)
        if self.scheme == "forward":
            return _FORWARD_FOLD_COUNT
        return 10 if len(self.model.rows) < _MIN_ROWS_FOR_FIVE_FOLDS else 5

    @cached_property
    def options(self) -> dict[str, Any]:
        """The arguments of `compare` that define the family, the weights and the folds."""
        model, spec, row_count = self.model, self.model.spec, len(self.model.table)
        own_options = spec.build_call().options
        options = {k: v for k, v in own_options.items() if k in ("family", "link", "weights")}
        options |= {"folds": self.fold_count} | ({"seed": self.seed} if self.seed else {})
        match self.scheme:
            case "given":
                options["folds"] = model.profile.folds
            case "grouped":
                options["cluster"] = spec.cluster[0]
            case "forward":
                options["time"] = model.profile.time or range(row_count)
            case "blocks":
                options["folds"] = np.arange(row_count) * self.fold_count // row_count
        return options

    @cached_property
    def prediction_call(self) -> ModelCall:
        """The final model, in a form that predicts the mean of the untransformed response."""
        spec = self.model.spec
        if spec.is_log:
            covariance = "HAC" if spec.covariance == "ar1" else spec.covariance
            spec = replace(spec, is_log=False, family="gamma", covariance=covariance)
        return spec.build_call()

    @property
    def fold_call(self) -> ModelCall:
        """`prediction_call` without the options that change only its covariance or its rows."""
        call, omitted = self.prediction_call, ("covariance", "cluster", "weights")
        return call._replace(options={k: v for k, v in call.options.items() if k not in omitted})

    @property
    def formula(self) -> str:
        """The formula of the other models: the user's terms, with the factors and the season."""
        spec = self.model.spec
        factors = {n: text for n, text in spec.replacements.items() if text.startswith("factor(")}
        base = replace(self.model.profile.spec, replacements=factors, seasons=spec.seasons)
        return base.build_call().formula

    @property
    def _builtin_name(self) -> str | None:
        """The name of the built-in model that equals the final one, if there is one."""
        call = self.fold_call
        is_plain = call.model != "gls" and not (self.model.spec.is_log or self.model.spec.firth)
        return call.model if is_plain and call.formula == self.formula else None

    @cached_property
    def comparison(self) -> Comparison | None:
        """None if the data is too small or degenerate, or the folds cannot be scored."""
        model, call = self.model, self.fold_call
        if len(model.rows) < _MIN_COMPARISON_ROWS or model.is_degenerate:
            return None

        def fit_final(formula: str, data: Any, **options: Any) -> Any:
            return getattr(hatmatrix, call.model)(call.formula, data, **call.options, **options)

        options: dict[str, Any] = self.options | {"max_rows": MAX_COMPARISON_ROWS, "baseline": True}
        if model.fit and not self._builtin_name:
            options["extra_models"] = {FINAL: fit_final}
        try:
            return run_comparison(self.formula, model.table.source, **options)
        except HatmatrixError:
            if self.scheme == "given":
                raise
            return None

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The records of the comparison, best first."""
        rows = self.comparison.rows if self.comparison else []
        name = self._builtin_name if self.model.fit else None
        return [row | {"model": FINAL} if row["model"] == name else row for row in rows]

    @property
    def metric(self) -> str:
        assert self.comparison
        return self.comparison.metric

    @property
    def skipped_models(self) -> list[str]:
        return self.comparison.skipped_models if self.comparison else []

    def get_row(self, model: str) -> dict[str, Any] | None:
        """Return the model's record, or None if it was not fitted."""
        rows = (row for row in self.rows if row["model"] == model)
        return next((row for row in rows if math.isfinite(row[self.metric])), None)

    def is_competitive(self, model: str) -> bool:
        """Whether the model is within one standard error, or 2%, of the best."""
        if (row := self.get_row(model)) is None:
            return False
        best, error = self.rows[0], self.metric
        return row[error] <= best[error] + max(best["std_error"], _MIN_IMPROVEMENT * best[error])

    def choose_model(self, has_association: bool) -> str | None:
        """Return the name of the recommended model, or None if no model could be fitted."""
        if not self.rows:
            is_final = has_association or self.model.is_degenerate
            return None if self.model.fit is None else FINAL if is_final else MEAN
        names = [row["model"] for row in self.rows if row["model"] in (FINAL, MEAN)]
        preferred = names if has_association else (MEAN, FINAL)
        simplest = next(row["model"] for row in self.rows if row["recommended"])
        return next(filter(self.is_competitive, preferred), simplest)

    def build_call(self, name: str) -> ModelCall:
        """Return the call that fits a model of the comparison to all the rows."""
        spec = self.model.spec
        if name == FINAL:
            return self.prediction_call
        if name == MEAN:
            call = replace(spec.independent, is_log=False, firth=False).build_call()
            formula = format_formula(spec.response, [], True, spec.formula.offsets)
            return ModelCall("ols" if spec.family == "gaussian" else "glm", formula, call.options)
        assert self.comparison
        model, formula, options = self.comparison.build_call(name)
        return ModelCall(
            model, formula, options | ({"weights": spec.weights} if spec.weights else {})
        )

    def refit_model(self, name: str) -> Fit:
        """Return a model of the comparison, fitted to all the rows used."""
        if name == FINAL and not self.model.spec.is_log:
            return self.model.fit
        if name in (FINAL, MEAN) or self.comparison is None:
            return self.build_call(name).fit_table(self.model.table)
        return self.comparison.refit(name)
