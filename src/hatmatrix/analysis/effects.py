"""The test of each predictor in the final model, and its effect in words."""

import calendar
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.analysis import column_roles as roles
from hatmatrix.analysis.final_model import FinalModel
from hatmatrix.analysis.model_spec import COUNT_FAMILIES, Season, test_columns
from hatmatrix.analysis.term_search import UNIT_ROOT_LEVEL, is_near_unit_root
from hatmatrix.core.types import Floats
from hatmatrix.data.columns import convert_to_categorical
from hatmatrix.data.source import Categorical
from hatmatrix.design.design import list_input_names
from hatmatrix.design.prediction import evaluate_new_data
from hatmatrix.formula.parser import Call, Name, list_column_names
from hatmatrix.inference.estimates import compute_critical_value
from hatmatrix.inference.multiple_comparisons import adjust_holm
from hatmatrix.reporting.localization import MessageCatalog
from hatmatrix.reporting.tables import convert_to_table, list_records

SIGNIFICANCE_LEVEL = 0.05
_MAX_ROBUST_DF, _ROBUST_JOINT_LEVEL = 10, 1e-4
_MAX_LISTED_LEVELS = 6
_GRID_SIZE = 60
#: The z statistic of a drift, or by which a curve must fall on both sides of a peak.
_MIN_STATISTIC = 2.5


class PredictorTest(NamedTuple):
    """The joint test of the terms of the input `name`, or of one `season` of it. `strength` ranks
    the tests, and `adjusted` is Holm's p-value."""

    name: str
    df: float
    p_value: float
    strength: float
    season: Season | None = None
    adjusted: float = math.nan


@dataclass(frozen=True, eq=False)
class Effects:
    model: FinalModel
    catalog: MessageCatalog

    @cached_property
    def tests(self) -> list[PredictorTest]:
        """Strongest first."""
        model, design = self.model, self.model.fit.design
        terms_by_input: dict[tuple[str, Season | None], list[int]] = {}
        seasons = {term: season for season in model.spec.seasons for term in season.terms}
        for index, term in enumerate(design.formula.terms):
            for name in list_input_names(term):
                terms_by_input.setdefault((name, seasons.get(term[0].text)), []).append(index)
        results = self._term_tests
        tests = []
        for (name, season), indices in terms_by_input.items():
            columns = [column for index in indices for column in design.terms[index].columns]
            result = results[indices[0]] if len(indices) == 1 else test_columns(model.fit, columns)
            # A sandwich estimate of so many variances is too noisy for a joint test on its own.
            if result["df"] > _MAX_ROBUST_DF and model.fit is not model.independent_fit:
                classical = test_columns(model.independent_fit, columns)
                result = classical if classical["p_value"] > result["p_value"] else result
            tests += [self._build_test(name, result, season)] * bool(result["df"])
        tests += [self._build_test(row["term"], row) for row in results[len(design.terms) :]]
        adjusted = adjust_holm(np.array([test.p_value for test in tests], dtype=float))
        tests = [test._replace(adjusted=float(p)) for test, p in zip(tests, adjusted, strict=True)]
        return sorted(tests, key=lambda test: -test.strength)

    @cached_property
    def significant_tests(self) -> list[PredictorTest]:
        return [
            test
            for test in self.tests
            if test.adjusted < SIGNIFICANCE_LEVEL and not self.is_stochastic_trend(test)
        ]

    def is_stochastic_trend(self, test: PredictorTest) -> bool:
        """Whether the test is of a trend that a random walk could have produced."""
        is_trend = test.name == self.model.profile.time and test.season is None
        if not (is_trend and is_near_unit_root(self.model.fit)) or test.p_value < UNIT_ROOT_LEVEL:
            return False
        # The test of a random walk's drift compares the whole change with the increments.
        y, grid = self.model.profile.y[self.model.rows], self.build_grid(test.name)
        residuals = (np.log(y) if self.model.spec.is_log else y) - self.model.fit.predict()
        change = self.estimate_differences(test.name, grid[-1:], grid[0])[0][0]
        return not abs(change) > _MIN_STATISTIC * np.linalg.norm(np.diff(residuals))

    @cached_property
    def overall_p_value(self) -> float:
        """The smaller of the joint test's p-value and twice the smallest adjusted p-value."""
        fit, design = self.model.fit, self.model.fit.design
        tests = [test for test in self.tests if not self.is_stochastic_trend(test)]
        smallest = float(np.fmin.reduce([test.adjusted for test in tests], initial=1.0))
        if len(self.tests) == 1 or len(tests) < len(self.tests) or self.model.spec.has_smooths:
            return smallest if tests else max(SIGNIFICANCE_LEVEL, *(t.p_value for t in self.tests))
        joint = fit.statistics().get("f_p_value")
        if joint is None:
            joint = test_columns(fit, range(design.intercept, len(design.names)))["p_value"]
        # A joint test under a sandwich covariance rejects too often.
        is_reliable = fit is self.model.independent_fit or joint < _ROBUST_JOINT_LEVEL
        is_reliable &= fit is self.model.independent_fit or len(design.names) <= 2 * _MAX_ROBUST_DF
        return float(np.fmin(joint if is_reliable else 1.0, 2 * smallest))

    @property
    def scale(self) -> str:
        """How a difference in the linear predictor is worded: a key of the table `change`."""
        spec = self.model.spec
        if spec.family == "gaussian":
            return "ratio" if spec.is_log else "difference"
        if spec.family in COUNT_FAMILIES:
            return "rate_ratio"
        return "odds_ratio" if spec.family.endswith("binomial") else "ratio"

    @property
    def outcome(self) -> str:
        """The response, or the event whose odds are modelled."""
        if self.scale != "odds_ratio":
            return self.model.response
        text = self.model.fit.design.response.text
        if "==" in text:
            return (text[1:-1] if text[0] + text[-1] == "()" else text).replace("==", "=")
        if self.model.profile.response_kind == "trials":
            return text.partition(" / (")[0]
        is_plain = isinstance(self.model.fit.design.response, Name)
        is_indicator = self.model.profile.response_kind == "binary" and is_plain
        return (
            f"{text} = 1"
            if is_indicator and self.model.table.get_numbers(text) is not None
            else text
        )

    def format_label(self, test: PredictorTest) -> str:
        if test.season is None:
            return test.name
        return self.catalog.format_message("season_label", cycle=test.season.cycle)

    def list_partners(self, name: str) -> list[str]:
        """Return the other inputs that share a term with `name`."""
        terms = map(list_input_names, self.model.spec.formula.terms)
        return list(
            {other: None for names in terms if name in names for other in names if other != name}
        )

    def describe_effect(self, test: PredictorTest) -> str:
        name = test.name
        if test.season:
            text = self._describe_season(name, test.season)
        elif name not in self.model.table.columns:
            text = self._describe_smooth(name)
        elif not (partners := self.list_partners(name)):
            text = self._describe_shape(name) if self.is_curved(name) else self._describe_step(name)
        else:
            text = self._describe_interaction(name, partners)
        return text or self._format("associated", x=name, p_value=test.p_value)

    def is_categorical(self, name: str) -> bool:
        variables = self._list_variables(name)
        if (values := self.model.used_table.get_numbers(name)) is None:
            return True
        is_factor = all(getattr(v.node, "function", "") in ("factor", "relevel") for v in variables)
        return is_factor or len(roles.list_distinct_values(values)) == 2

    def is_curved(self, name: str) -> bool:
        return not self.is_categorical(name) and self._get_linear_form(name) is None

    def build_grid(self, name: str) -> Any:
        """Return the level codes or values of a factor, or the central quantiles of a number."""
        table = self.model.used_table
        if (values := table.get_numbers(name)) is None:
            column = convert_to_categorical(table.columns[name])
            codes = np.flatnonzero(np.bincount(column.codes[column.codes >= 0]))
            return codes if column.declared else codes[np.argsort(np.array(column.levels)[codes])]
        if self.is_categorical(name):
            return np.unique(values[np.isfinite(values)])
        margin = 0.0 if name == self.model.profile.time else 0.025
        probabilities = np.linspace(margin, 1 - margin, _GRID_SIZE)
        sample = values[:: 1 + len(values) // 20_000]
        return np.unique(np.nanquantile(sample, probabilities, method="inverted_cdf"))

    def estimate_differences(
        self, name: str, values: Any, reference: Any, at: Mapping[str, Any] | None = None
    ) -> tuple[Floats, Floats]:
        """Return the linear predictor at `values` less that at `reference`, without the season,
        and the standard errors."""
        rows = self._build_rows({name: np.append(values, reference), **(at or {})})
        rows[:, self._list_seasonal_columns(self.model.spec.seasonal_terms)] = 0.0
        estimates = self.model.fit.estimates
        padding = len(estimates.solution.coef) - rows.shape[1]
        return estimates.estimate_functions(np.pad(rows[:-1] - rows[-1], ((0, 0), (0, padding))))

    @cached_property
    def _term_tests(self) -> list[dict[str, Any]]:
        fit, spec = self.model.fit, self.model.spec
        options = {"method": "wald"} if spec.build_call().model == "glm" else {}
        if spec.firth and fit is self.model.independent_fit:
            # Wald tests lose their power under separation, and likelihood ratios do not.
            fit, options = replace(spec, firth=False).fit_table(self.model.table), {}
        records = list_records(convert_to_table(fit.anova(**options)))
        return records if self.model.spec.has_smooths else records[: len(fit.design.terms)]

    def _build_test(self, name: str, result: Any, season: Season | None = None) -> PredictorTest:
        df, statistic, p_value = (float(result[key] or 0) for key in ("df", "statistic", "p_value"))
        has_f = math.isfinite(self.model.fit.estimates.df)
        strength = np.nan_to_num(statistic * (df if has_f else 1) - 2 * df)
        is_tested = result["p_value"] is not None
        return PredictorTest(name, df, p_value if is_tested else math.nan, float(strength), season)

    def _format(self, key: str, **fields: Any) -> str:
        return self.catalog.format_message(key, y=self.outcome, scale=self.scale, **fields)

    def _list_variables(self, name: str) -> list[Any]:
        seasonal = self.model.spec.seasonal_terms
        return [
            variable
            for variable in self.model.fit.design.variables
            if name in list_column_names(variable.node) and variable.label not in seasonal
        ]

    def _list_seasonal_columns(self, terms: Any) -> list[int]:
        return [index for index, name in enumerate(self.model.fit.design.names) if name in terms]

    def _get_linear_form(self, name: str) -> str | None:
        """Return "linear" or "log" if the input enters only as itself or as its logarithm."""
        nodes = [variable.node for variable in self._list_variables(name)]
        if len(nodes) == 1 and isinstance(node := nodes[0], Call) and len(node.args) == 1:
            forms = dict.fromkeys(("log", "log2", "log10"), "log")
            forms |= dict.fromkeys(("scale", "as.numeric", "I"), "linear")
            return forms.get(node.function) if isinstance(node.args[0], Name) else None
        return "linear" if len(nodes) == 1 and isinstance(nodes[0], Name) else None

    def _build_source(self, settings: Mapping[str, Any]) -> Any:
        """Return copies of the first row with the `settings`, which are codes for a factor."""
        count = max(np.size(values) for values in settings.values())
        table = self.model.used_table.select_rows(np.zeros(count, np.intp))
        for name, values in settings.items():
            column, values = table.columns[name], np.broadcast_to(values, count).copy()
            if isinstance(column, Categorical):
                values = replace(column, codes=values.astype(np.intp))
            elif column.dtype.kind == "b" or self.is_categorical(name):
                values = values.astype(column.dtype)
            table = table.replace_column(name, values)
        return table.source

    def _build_rows(self, settings: Mapping[str, Any]) -> Floats:
        design, source = self.model.fit.design, self._build_source(settings)
        return evaluate_new_data(
            design, source, lambda batch, _: {"x": batch.to_dense()[:, : len(design.names)]}
        )[0]["x"]

    def _build_change(self, estimate: float, std_error: float) -> dict[str, Any] | None:
        """Return the fields of the template `change`, or None if the change is not estimable."""
        margin = compute_critical_value(0.95, self.model.fit.estimates.df) * std_error
        values = np.array([estimate, estimate - margin, estimate + margin])
        if self.scale != "difference":
            with np.errstate(over="ignore"):
                values = np.exp(values)
        elif estimate < 0:
            values = -values[[0, 2, 1]]
        if not np.isfinite(values).all():
            return None
        fields: dict[str, Any] = dict(zip(("size", "lower", "upper"), values.tolist(), strict=True))
        if self.scale != "difference" and 0.9 < values[0] < 1.1:
            fields = {key: f"{value:.3f}" for key, value in fields.items()}
        return fields | {"is_increase": bool(estimate >= 0)}

    def _estimate_change(self, name: str, value: Any, reference: Any, at: Any = None) -> Any:
        estimates, std_errors = self.estimate_differences(name, [value], reference, at)
        return self._build_change(float(estimates[0]), float(std_errors[0]))

    def _choose_step(self, name: str) -> tuple[Any, Any, str]:
        """Return two values of an input, and the phrase for going from the second to the first."""
        table, grid, form = (
            self.model.used_table,
            self.build_grid(name),
            self._get_linear_form(name),
        )
        if self.is_categorical(name) or form is None:
            high, low, key = grid[-1], grid[0], "step_range"
            if self.is_categorical(name):
                key = "step_levels"
                if len(grid) > 2:
                    fitted = self.model.fit.predict(self._build_source({name: grid}), scale="link")
                    fitted = np.where(np.isnan(fitted), np.nanmean(fitted), fitted)
                    high, low, key = grid[fitted.argmax()], grid[fitted.argmin()], "step_extremes"
            labels = {"high": table.format_value(name, high), "low": table.format_value(name, low)}
            return high, low, self._format(key, x=name, **labels)
        start, span = float(grid[len(grid) // 2]), float(np.ptp(grid))
        if form == "log":
            return 2 * start, start, self._format("step_doubling", x=name)
        if day := table.get_day_length(name):
            lengths = {"year": 365.25 * day, "day": day, "hour": day / 24}
            unit = next((key for key, length in lengths.items() if span > 1.5 * length), "hour")
            return start + lengths[unit], start, self._format("step_time", x=name, unit=unit)
        is_unit_legible = not span or (span >= 1 and (self.scale == "difference" or span < 200))
        step = 1.0 if is_unit_legible else 10.0 ** math.floor(math.log10(span / 2))
        key = "step_unit" if step == 1 else "step_units"
        return start + step, start, self._format(key, x=name, step=f"{step:,.10g}")

    def _describe_step(self, name: str) -> str:
        high, low, step = self._choose_step(name)
        change = self._estimate_change(name, high, low)
        return self._format("effect", step=step, **change) if change else ""

    def _describe_interaction(self, name: str, partners: list[str]) -> str:
        """Describe the effect of one input at several values of the only other one."""
        if len(partners) > 1:
            return self._format("interactions", x=name, partners=partners)
        if self.list_partners(partner := partners[0]) == [name]:
            is_swapped = self.is_categorical(name) and (
                not self.is_categorical(partner)
                or len(self.build_grid(partner)) < len(self.build_grid(name))
            )
            name, partner = (partner, name) if is_swapped else (name, partner)
        (high, low, step), grid = self._choose_step(name), self.build_grid(partner)
        if not self.is_categorical(partner):
            grid = np.unique(grid[[len(grid) // 4, 3 * len(grid) // 4]])
        elif len(grid) > _MAX_LISTED_LEVELS:
            return self._format("interactions", x=name, partners=[partner])
        if self.is_categorical(name):
            labels = (self.model.used_table.format_value(name, value) for value in (high, low))
            step = self._format(
                "step_levels", x=name, **dict(zip(("high", "low"), labels, strict=True))
            )
        changes = [self._estimate_change(name, high, low, {partner: value}) for value in grid]
        parts = [
            self._format(
                "conditional_change",
                group=partner,
                level=self.model.used_table.format_value(partner, value),
                **change,
            )
            for value, change in zip(grid, changes, strict=True)
            if change
        ]
        key = (
            "unequal_slopes"
            if self._get_linear_form(name) and not self.is_categorical(name)
            else "interaction"
        )
        terms = zip(self.model.fit.design.formula.terms, self._term_tests, strict=False)
        p_values = [
            t["p_value"] for term, t in terms if {name, partner} <= {*list_input_names(term)}
        ]
        if not (np.array(p_values, dtype=float) < SIGNIFICANCE_LEVEL).any():
            key = "no_interaction"
        changes_text = self._format("separator").join(parts)
        return self._format(key, x=name, group=partner, step=step, changes=changes_text) * bool(
            parts
        )

    def _describe_shape(self, name: str) -> str:
        grid = self.build_grid(name)
        curve = self.estimate_differences(name, grid, grid[0])[0]
        if np.isnan(curve).any():
            return ""
        shape, points = _classify_curve(
            grid,
            curve,
            lambda index: self.estimate_differences(name, grid, grid[index])[1],
            self.scale,
        )
        labels = {k: self.model.used_table.format_value(name, grid[i]) for k, i in points.items()}
        first, last = sorted((int(curve.argmin()), int(curve.argmax()))) if points else (0, -1)
        ends = (self.model.used_table.format_value(name, grid[index]) for index in (first, last))
        step = self._format("step_range", x=name, **dict(zip(("low", "high"), ends, strict=True)))
        change = self._estimate_change(name, grid[last], grid[first])
        return self.catalog.join_sentences(
            self.catalog.format_message(
                "trend" if name == self.model.profile.time else "curve",
                y=self.model.response,
                x=name,
                shape=shape,
                **labels,
            ),
            self._format("effect", step=step, **change) if change else "",
        )

    def _describe_smooth(self, term: str) -> str:
        """Describe a smooth of one number that the formula names."""
        effect = convert_to_table(self.model.fit.effects(term))
        name, grid = next(iter(effect.items()))
        if len(effect) != 5 or np.asarray(grid).dtype.kind != "f":
            return ""
        curve, errors = np.asarray(effect["estimate"]), np.asarray(effect["std_error"])
        shape, points = _classify_curve(
            grid, curve, lambda index: np.hypot(errors, errors[index]), self.scale
        )
        table = self.model.used_table
        labels = {
            key: table.format_value(name, grid[index]) if name in table.columns else grid[index]
            for key, index in points.items()
        }
        return self.catalog.format_message(
            "smooth", y=self.model.response, x=name, shape=shape, **labels
        )

    def _describe_season(self, name: str, season: Season) -> str:
        """Compare the phases of the cycle with the highest and the lowest seasonal component."""
        table, fit = self.model.used_table, self.model.fit
        times = np.unique(table.get_numbers(name))  # type: ignore[arg-type]
        times = times[times < times[0] + 0.999 * season.period]
        times = times[:: 1 + len(times) // 400]
        columns, rows = self._list_seasonal_columns(season.terms), self._build_rows({name: times})
        component = rows[:, columns] @ np.nan_to_num(fit.coef[columns])
        high, low = int(component.argmax()), int(component.argmin())
        function = np.zeros((1, rows.shape[1]))
        function[0, columns] = (rows[high] - rows[low])[columns]
        change = self._build_change(
            *(float(v[0]) for v in fit.estimates.estimate_functions(function))
        )

        def format_phase(index: int) -> str:
            if season.cycle == "steps":
                return self._format("phase_step", x=name, at=table.format_value(name, times[index]))
            if table.get_day_length(name) is None:
                return self.catalog.get_name(
                    calendar.Month(int(times[index] % 1 * 12 + 0.1) % 12 + 1).name
                )
            time = table.convert_to_datetime(name, times[index])
            if season.cycle == "day":
                return self._format("phase_hour", at=time.strftime("%H:%M"))
            is_annual = season.cycle == "year"
            member = calendar.Month(time.month) if is_annual else calendar.Day(time.weekday())
            return self.catalog.get_name(member.name)

        fields = {"cycle": season.cycle, "count": len(times), "response": self.model.response}
        fields |= {"high": format_phase(high), "low": format_phase(low)}
        return self._format("season", **fields, **change) if change else ""


def _classify_curve(
    grid: Floats, curve: Floats, get_errors: Callable[[int], Floats], scale: str
) -> tuple[str, dict[str, int]]:
    """Return a key of the table `shape`, and the indices of the curve's `peak` and `trough`.

    `get_errors(index)` gives the standard errors of the differences from that point.
    """
    points = {}
    for sign, key in ((1, "peak"), (-1, "trough")):
        index = int((sign * curve).argmax())
        is_beyond = sign * (curve[index] - curve) > _MIN_STATISTIC * get_errors(index)
        is_beyond &= abs(curve[index] - curve) > 0.05 * np.ptp(curve)
        if is_beyond[:index].any() and is_beyond[index + 1 :].any():
            points[key] = index
    if points:
        return "_".join(points), points
    curve = curve if scale in ("difference", "odds_ratio") else np.exp(curve - curve.max())
    middle = np.interp((grid[0] + grid[-1]) / 2, grid, curve)
    proportion = (middle - curve[0]) / ((curve[-1] - curve[0]) or 1.0)
    rate = "slowing" if proportion > 0.58 else "accelerating" if proportion < 0.42 else "uneven"
    return f"{'rise' if curve[-1] > curve[0] else 'fall'}_{rate}", {}
