"""Adjusted means, their contrasts, and slopes, for any model with a coefficient covariance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Ints
from hatmatrix.data.columns import format_label
from hatmatrix.design.design import Design, list_input_names
from hatmatrix.design.factor_structure import FactorStructure, learn_factor_structure
from hatmatrix.design.model_frame import ModelFrame, concatenate_parts, require_frame
from hatmatrix.design.reference_grid import (
    GridSpace,
    ReferenceGrid,
    Settings,
    build_reference_grid,
    check_grid_size,
    check_settings,
)
from hatmatrix.errors import HatmatrixError, check_choice, check_level, suggest_choice
from hatmatrix.formula.parser import list_column_names
from hatmatrix.inference.comparisons import Comparison, build_contrasts, resolve_adjustment
from hatmatrix.inference.margins import Linearization, exponentiate_estimates, tabulate_margins
from hatmatrix.models.inverse_prediction import format_setting
from hatmatrix.models.margin_averages import (
    Scenario,
    average_over_data,
    average_over_grid,
    average_scaled_slopes,
    get_estimates,
)
from hatmatrix.models.margin_scale import MarginScale
from hatmatrix.models.predictor import IDENTITY, Predictor
from hatmatrix.models.response_scale import ResponseInverse
from hatmatrix.models.training_domain import TrainingDomain
from hatmatrix.reporting.tables import Table

type Factors = str | Sequence[str] | None


class MarginOptions(NamedTuple):
    """The keywords that `means`, `contrasts` and `slopes` share."""

    at: Mapping[str, Any] | None = None
    by: Factors = None
    scale: str | None = None
    average: bool = False
    level: float = 0.95


class _Effect(NamedTuple):
    """A row of `slopes`: the slope in `axis`, or the difference between two of its `levels`."""

    term: str
    axis: str
    levels: tuple[Any, ...] = ()


def build_grid_space(
    design: Design, domain: TrainingDomain, rows: ModelFrame | FactorStructure | None
) -> GridSpace:
    """`rows` are the training rows, or the structure saved from them. With neither, the factors
    are treated as crossed."""
    means = {name: span.mean for name, span in domain.spans.items()}
    binary = {
        name: (span.low, span.high)
        for name, span in domain.spans.items()
        if not span.has_interior and span.low < span.high
    }
    if isinstance(rows, ModelFrame):
        rows = learn_factor_structure(rows, list(domain.labels), binary)
    return GridSpace(design, means, binary, rows or FactorStructure())


@dataclass(frozen=True, eq=False)
class Margins:
    """Only `average=True` reads `frame`."""

    space: GridSpace
    predictor: Predictor
    frame: ModelFrame | None

    def compute_means(self, factor: Factors, options: MarginOptions) -> Table:
        scale = self._resolve_scale(options)
        grid, titles, focus = self._build_factor_grid(factor, options)
        margins = self._average_predictions(grid, options, scale)
        table = tabulate_margins(margins, get_estimates(self.predictor), options.level)
        if not (options.average or scale.is_identity):
            table = scale.transform_table(table, self.predictor.errors)
        axes = [*focus, *(name for name in grid.settings if name not in focus)]
        labels = _format_labels(grid, axes, titles | dict.fromkeys(focus, ""))
        return _join_columns(labels, _list_axis_values(grid, axes, titles), table)

    def compute_contrasts(
        self,
        factor: Factors,
        options: MarginOptions,
        comparison: Comparison,
        control: Any,
        adjust: str | None,
        ratio: bool,
    ) -> Table:
        """Each combination of the settings other than `factor` is a separate family."""
        if control is not None:
            if comparison not in ("pairwise", "control"):
                raise HatmatrixError(f'control={control!r} needs comparison="control".')
            comparison, control = "control", format_setting(control)
        adjust, estimates = resolve_adjustment(comparison, adjust), get_estimates(self.predictor)
        grid, titles, focus = self._build_factor_grid(factor, options)
        margins = self._linearize_compared_means(grid, options, ratio)
        others = [name for name in grid.settings if name not in focus]
        # The first list labels the whole combination of levels, and the others each factor.
        labels = [
            _format_labels(grid, axes, dict.fromkeys(axes, ""))
            for axes in (focus, *([name] for name in focus))
        ]
        families: dict[tuple[int, ...], list[int]] = {}
        for index in range(grid.estimate_count):
            families.setdefault(tuple(grid.codes[n][index] for n in others[::-1]), []).append(index)
        parts, rows, texts = [], [], [[] for _ in labels]  # type: ignore[var-annotated]
        for _, members in sorted(families.items()):
            if comparison == "pairwise":
                check_grid_size(len(members) * (len(members) - 1) // 2, margins.jacobian.shape[1])
            contrasts = build_contrasts(comparison, [labels[0][i] for i in members], control)
            indices = np.array(members)[contrasts.indices]
            combined = margins.combine(indices, contrasts.weights)
            parts.append(tabulate_margins(combined, estimates, options.level, adjust, indices))
            rows += [members[0]] * len(indices)
            for column, names in zip(texts, labels, strict=True):
                column += contrasts._replace(indices=indices).format_labels(names, "-/"[ratio])
        table, suffixes = concatenate_parts(parts), _format_labels(grid, others, titles)
        terms = [_append_suffix(text, suffixes[i]) for text, i in zip(texts[0], rows, strict=True)]
        columns = dict(zip((titles.get(name, name) for name in focus), texts[1:], strict=True))
        columns |= _list_axis_values(grid, others, titles, rows)
        return _join_columns(terms, columns, exponentiate_estimates(table) if ratio else table)

    def compute_slopes(self, variable: Factors, options: MarginOptions) -> Table:
        """For one variable without `at`, `by` or `average`, there is a row for each level of the
        factors that interact with it."""
        scale, effects = self._resolve_scale(options), self._list_effects(variable, options.average)
        is_single = isinstance(variable, str) and not effects[0].levels
        settings = self._collect_settings([], options)
        if is_single and options.at is None and options.by is None and not options.average:
            settings = self._find_interacting_factors(effects[0].axis)
        if options.average:
            grid, titles = _build_grid(self.space, settings)
            margins = self._average_effects(grid, effects, options, scale)
        else:
            parts = []
            for effect in effects:
                grid, titles = _build_grid(self.space.hold_at_mean(effect.axis), settings)
                parts.append(average_scaled_slopes(grid, self.predictor, scale, effect.axis))
            jacobians, offsets, is_linear = zip(*parts, strict=True)
            margins = Linearization(np.vstack(jacobians), np.concatenate(offsets), is_linear[0])
        table = tabulate_margins(margins, get_estimates(self.predictor), options.level)
        suffixes = _format_labels(grid, list(grid.settings), titles)
        rows = list(range(grid.estimate_count)) * len(effects)
        columns = _list_axis_values(grid, list(grid.settings), titles, rows)
        if is_single:
            return _join_columns([text or effects[0].term for text in suffixes], columns, table)
        terms = [_append_suffix(effect.term, suffix) for effect in effects for suffix in suffixes]
        kinds = [" - ".join(map(format_setting, effect.levels)) or "dy/dx" for effect in effects]
        contrast_column = {"contrast": [kind for kind in kinds for _ in suffixes]}
        return _join_columns(terms, columns, contrast_column | table)

    def _resolve_scale(self, options: MarginOptions) -> MarginScale:
        check_level(options.level)
        if not isinstance(options.average, bool | np.bool_):
            raise HatmatrixError(f"average must be True or False, not {options.average!r}.")
        default = "response" if options.average else "link"
        name = default if options.scale is None else options.scale
        return MarginScale.from_name(name, self.space.design, self.predictor)

    def _linearize_compared_means(
        self, grid: ReferenceGrid, options: MarginOptions, ratio: bool
    ) -> Linearization:
        """The quantities whose differences are reported, or for ratios exponentiated."""
        if not isinstance(ratio, bool):
            raise HatmatrixError(f"ratio must be True or False, not {ratio!r}.")
        link, estimates = self.predictor.link, get_estimates(self.predictor)
        is_link_scale = options.scale == "link" or (options.scale is None and not options.average)
        is_logarithmic = is_link_scale and link.name in ("log", "logit")
        if ratio and not is_logarithmic:
            if options.scale == "link" and link is not IDENTITY:
                raise HatmatrixError(
                    f'ratio=True with scale="link" needs a log or logit link, not {link.name!r}.'
                )
            is_transformed = ResponseInverse.from_expression(self.space.design.response).steps
            default = "original" if is_transformed and link is IDENTITY else "response"
            options = options._replace(scale=options.scale or default)
        scale = self._resolve_scale(options)
        margins = self._average_predictions(grid, options, scale)
        if not (options.average or scale.is_identity):
            values, slopes, _ = scale.evaluate(margins.estimate_values(estimates)[0])
            margins = Linearization(margins.jacobian * slopes[:, None], values, False)
        return margins.take_logarithm(estimates) if ratio and not is_logarithmic else margins

    def _average_predictions(
        self, grid: ReferenceGrid, options: MarginOptions, scale: MarginScale
    ) -> Linearization:
        """Over the data the result is on `scale`, and over the grid it is on the link scale."""
        if not options.average:
            return average_over_grid(grid, self.predictor)
        margins, indices = self._average_scenarios(grid, [Scenario({})], options, scale)
        return margins.take(indices[0])

    def _average_effects(
        self,
        grid: ReferenceGrid,
        effects: list[_Effect],
        options: MarginOptions,
        scale: MarginScale,
    ) -> Linearization:
        slopes = [effect.axis for effect in effects if not effect.levels]
        cells = list(dict.fromkeys((e.axis, level) for e in effects for level in e.levels))
        scenarios = [Scenario({}, slopes), *(Scenario({axis: level}) for axis, level in cells)]
        margins, indices = self._average_scenarios(grid, scenarios, options, scale)
        rows = dict(zip([*slopes, *cells], indices, strict=True))
        pairs = [[rows[e.axis, v] for v in e.levels] or [rows[e.axis]] * 2 for e in effects]
        weights = np.repeat([[1.0, -bool(e.levels)] for e in effects], grid.estimate_count, axis=0)
        return margins.combine(np.hstack(pairs).T, weights)

    def _average_scenarios(
        self,
        grid: ReferenceGrid,
        scenarios: list[Scenario],
        options: MarginOptions,
        scale: MarginScale,
    ) -> tuple[Linearization, Ints]:
        """Average each quantity of `scenarios` at each estimate of the grid. `by` selects rows, and
        the other axes replace values. Return the averages and their indices, a row per quantity."""
        space = self.space
        names = [n for n in _split_factors(options.by, space.levels) if n not in (options.at or {})]
        by = list(dict.fromkeys(space.aliases.get(name, name) for name in names))
        groups, group_count = np.zeros(grid.estimate_count, dtype=np.intp), 1
        for name in by:
            groups += group_count * grid.codes[name]
            group_count *= len(grid.settings[name])
        axes = [name for name in grid.settings if name not in by]
        codes = np.column_stack([0 * groups, *(grid.codes[name] for name in axes)])
        cells, cell_indices = np.unique(codes, axis=0, return_inverse=True)
        expanded = [
            Scenario({n: grid.settings[n][c] for n, c in zip(axes, cell, strict=True)} | {**s}, d)
            for cell in cells[:, 1:].tolist()
            for s, d in scenarios
        ]
        frame = require_frame(self.frame, "average=True")
        margins = average_over_data(frame, space, self.predictor, scale, expanded, by)
        count = sum(len(scenario.slopes) for scenario in scenarios)
        return margins, (cell_indices * count + np.arange(count)[:, None]) * group_count + groups

    def _list_effects(self, variable: Factors, average: bool) -> list[_Effect]:
        """Over the data, a factor or a 0/1 input has differences from its first level."""
        space = self.space
        factors = {space.aliases.get(v.label, v.label): v for v in space.variables if v.levels}
        numeric_nodes = [v.node for v in space.variables if not v.levels]
        continuous = {*list_input_names([*numeric_nodes, *space.design.offsets])}
        random = {
            space.design.extras[name].label
            for term in self.predictor.list_basis_terms()
            for name in term.random_factors
        }
        effects: dict[str, list[_Effect]] = {}
        for name in space.design.inputs:
            is_indicator = average and tuple(space.binary.get(name, ())) == (0, 1)
            if name in factors or name not in space.means:
                axes = [name]
            elif is_indicator or name in continuous:
                effects[name] = [_Effect(name, name, (1.0, 0.0) * is_indicator)]
                continue
            else:
                axes = [key for key, v in factors.items() if name in list_column_names(v.node)]
            for axis in axes if average else ():
                label = factors[axis].label if axis in factors else axis
                if axis in space.levels and (variable is not None or label not in random):
                    first, *rest = space.levels[axis]
                    differences = (_Effect(f"{label}[{v}]", axis, (v, first)) for v in rest)
                    effects.setdefault(name, []).extend(differences)
        if variable is None:
            names = [n for n in list_input_names(v.node for v in space.variables) if n in effects]
        else:
            given = variable if isinstance(variable, list | tuple) else [variable]
            names = [space.aliases.get(name, name) for name in map(str, given)]
        for name in names:
            if name in space.means and name not in effects and name not in factors:
                raise HatmatrixError(f"The fit is a step function of {name!r}, so it has no slope.")
            check_choice("variable", name, effects)
        if not names:
            raise HatmatrixError(f"The model has no {'' if average else 'numeric '}predictor.")
        return list(dict.fromkeys(effect for name in names for effect in effects[name]))

    def _find_interacting_factors(self, name: str) -> Settings:
        design, levels = self.space.design, self.space.hold_at_mean(name).levels
        terms = [[design.variables[i] for i in term.variables] for term in design.terms]
        terms += [
            [design.extras[key] for key in term.extras]
            for term in self.predictor.list_basis_terms()
            if not term.random_factors
        ]
        return {
            variable.label: levels[variable.label]
            for term in terms
            if name in list_input_names(variable.node for variable in term)
            for variable in term
            if variable.label in levels and name not in list_column_names(variable.node)
        }

    def _collect_settings(self, focus: list[str], options: MarginOptions) -> Settings:
        """The values of the factors `focus` and `by`, followed by the others in `at`."""
        levels = self.space.levels
        settings = check_settings(
            options.at, [*dict.fromkeys([*self.space.design.inputs, *levels])]
        )
        known, names = levels | settings, [*focus, *_split_factors(options.by, levels)]
        for name in names:
            if name in self.space.means and name not in known:
                raise HatmatrixError(
                    f"{name!r} is numeric. Give its values in at={{...}}, or fit it as "
                    f"factor({name})."
                )
            if name not in known:
                raise HatmatrixError(
                    f"The model has no factor {name!r}. {suggest_choice(name, levels)}"
                )
        return {name: known[name] for name in names} | settings

    def _build_factor_grid(
        self, factor: Factors, options: MarginOptions
    ) -> tuple[ReferenceGrid, dict[str, str], list[str]]:
        """The grid, each axis's title, and the axes that are compared. Those are `factor`, which
        varies fastest, and the parents of a nested one that `at` and `by` do not name."""
        focus = _split_factors(factor, self.space.levels) or [str(factor)]
        grid, titles = _build_grid(self.space, self._collect_settings(focus, options))
        focus = list(dict.fromkeys(self.space.aliases.get(name, name) for name in focus))
        for nest, _ in reversed(grid.nests):
            if nest.factor in focus:
                focus += [name for name in nest.parents if name not in titles and name not in focus]
        return grid, titles, focus

    def cross_factors(self, names: Sequence[str]) -> Margins:
        return replace(self, space=self.space.cross_factors(names))


def _build_grid(space: GridSpace, settings: Settings) -> tuple[ReferenceGrid, dict[str, str]]:
    """The grid, and for each axis in `settings` the name by which the caller knows it."""
    titles = {space.aliases.get(name, name): name for name in settings}
    return build_reference_grid(space, {n: settings[title] for n, title in titles.items()}), titles


def _split_factors(factors: Any, known: Settings) -> list[str]:
    if isinstance(factors, str) and factors not in known:
        return [part.strip() for part in factors.replace("*", ":").split(":")]
    return list(factors) if isinstance(factors, list | tuple) else [factors] * (factors is not None)


def _format_labels(grid: ReferenceGrid, axes: list[str], titles: Mapping[str, str]) -> list[str]:
    """A label such as "a, x = 2" for each estimate. An empty title leaves only the value."""
    columns = []
    for name in axes:
        prefix = f"{title} = " if (title := titles.get(name, name)) else ""
        texts = [prefix + format_setting(value) for value in grid.settings[name]]
        columns.append([texts[code] for code in grid.codes[name].tolist()])
    return [", ".join(parts) for parts in zip(*columns, strict=True)] or [""] * grid.estimate_count


def _append_suffix(label: str, suffix: str) -> str:
    return f"{label} | {suffix}" if suffix else label


def _list_axis_values(
    grid: ReferenceGrid, axes: list[str], titles: Mapping[str, str], rows: Any = slice(None)
) -> Table:
    """A column for each axis: numbers for a numeric input, and otherwise labels."""
    columns: Table = {}
    for name in axes:
        values, codes = grid.settings[name], grid.codes[name][rows]
        if name not in grid.space.aliases.values() and np.asarray(values).dtype.kind in "iuf":
            columns[titles.get(name, name)] = np.array(values, dtype=np.float64)[codes]
        else:
            labels = list(map(format_label, values))
            columns[titles.get(name, name)] = [labels[code] for code in codes.tolist()]
    return columns


def _join_columns(terms: list[str], axis_columns: Table, table: Table) -> Table:
    """An axis whose name is that of another column gets a trailing underscore."""
    reserved = {"term", *table}
    renamed = {name + "_" * (name in reserved): values for name, values in axis_columns.items()}
    return {"term": terms, **renamed, **table}
