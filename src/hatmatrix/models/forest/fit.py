"""The result of `random_forest`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.columns import DAYS, concatenate_columns, is_time_unit
from hatmatrix.data.memory import MemorySource
from hatmatrix.data.source import Categorical, Chunk, Column
from hatmatrix.data.types import DataFrame
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import list_input_names
from hatmatrix.errors import HatmatrixError, check_choice, check_count, check_keywords
from hatmatrix.formula.times import SECONDS_PER_DAY
from hatmatrix.models.fit import Fit
from hatmatrix.models.forest.trees import ForestPredictor
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.tables import Table
lazy from hatmatrix.models.fit_plot import get_response_label, plot_fit, subsample_block
lazy from hatmatrix.reporting.forest_plots import plot_importance, plot_partial_dependence

_GRID_SIZE, _MAX_AVERAGED_ROWS, _MAX_PANELS = 30, 300, 9


class OutOfBagSample(NamedTuple):
    """Training rows, with the indices of those that each tree was grown without."""

    x: Floats
    y: Floats
    weights: Floats
    rows_by_tree: list[Ints]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ForestFit(Fit):
    """A random forest. `scores` are out-of-bag statistics."""

    title: str = "Random forest"
    predictor: ForestPredictor
    scores: dict[str, float]
    out_of_bag: OutOfBagSample | None = None
    fit_notes: tuple[Note, ...] = ()

    @check_keywords
    def compute_importance(self, seed: int = 0) -> DataFrame:
        """The permutation importance of each term, largest first.

        It is the increase in a tree's mean squared error (the Brier score for a binomial forest)
        on its out-of-bag rows when the term's columns are shuffled, averaged over the trees.
        `std_error` is the Monte Carlo error of that average, not a sampling error.

        >>> fit = hm.random_forest("dist ~ speed", "examples/cars.csv", trees=30)
        >>> fit.compute_importance().columns
        ['term', 'importance', 'std_error']
        """
        return self.convert_table(self._tabulate_importance(check_count("seed", seed, least=0)))

    @check_keywords
    def compute_partial_dependence(self, variable: str) -> DataFrame:
        """The mean prediction for a sample of the rows, with `variable` set to each of its levels
        or to up to 30 of its quantiles. Timestamps with a time zone are given in UTC.

        >>> fit = hm.random_forest("breaks ~ tension", "examples/warpbreaks.csv", trees=30)
        >>> fit.compute_partial_dependence("tension")["value"].to_list()
        ['H', 'L', 'M']
        """
        check_choice("variable", variable, self.design.inputs)
        return self.convert_table(self._tabulate_dependence(variable, self._sample_inputs()))

    def compute_statistics(self) -> dict[str, Any]:
        return {"trees": len(self.predictor.trees.roots), **self.scores}

    def collect_notes(self) -> list[Note]:
        return list(self.fit_notes)

    def list_remarks(self) -> list[str]:
        lines = [f"{len(self.predictor.trees.roots):,} trees. The statistics are out-of-bag."]
        if self.predictor.is_binomial:
            log_loss, auc = (format_number(self.scores[name]) for name in ("log_loss", "auc"))
            lines.append(
                f"Predicts the {get_response_label(self)}   Log loss {log_loss}   AUC {auc}"
            )
        return lines

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        if self.frame is None:
            return {"fit": partial(plot_fit, self)}
        return {
            "partial_dependence": self._plot_partial_dependence,
            "importance": lambda: plot_importance(self._tabulate_importance(0)),
            "fit": partial(plot_fit, self),
        }

    def detach_rows(self) -> Self:
        return replace(super().detach_rows(), out_of_bag=None)

    def _tabulate_importance(self, seed: int) -> Table:
        self.get_frame("compute_importance")
        assert self.out_of_bag
        sample, terms, random = self.out_of_bag, self.design.terms, np.random.default_rng(seed)
        term_columns = [np.array(term.columns) - self.design.intercept for term in terms]

        def compute_error(x: Floats, tree_index: int, rows: Ints) -> float:
            means = self.predictor.trees.predict_rows(x, slice(tree_index, tree_index + 1))
            return float(sample.weights[rows] @ (sample.y[rows] - means) ** 2)

        increases = []
        for tree_index, rows in enumerate(sample.rows_by_tree):
            if len(rows) < 2:
                continue
            x, permutation, errors = sample.x[rows], random.permutation(len(rows)), []
            for columns in term_columns:
                original = x[:, columns]
                x[:, columns] = original[permutation]
                errors.append(compute_error(x, tree_index, rows))
                x[:, columns] = original
            baseline = compute_error(x, tree_index, rows)
            increases.append(np.subtract(errors, baseline) / sample.weights[rows].sum())
        if len(increases) < 2:
            raise HatmatrixError("compute_importance requires two trees with two out-of-bag rows.")
        importance = np.mean(increases, axis=0)
        order = np.argsort(-importance, kind="stable")
        return {
            "term": [terms[index].label for index in order],
            "importance": importance[order],
            "std_error": np.std(increases, axis=0, ddof=1)[order] / np.sqrt(len(increases)),
        }

    def _sample_inputs(self) -> dict[str, Column]:
        names, row_count = self.design.inputs, self.n

        def sample_block(batch: Batch) -> list[Table]:
            ordinals = batch.first_ordinal + np.arange(len(batch))
            columns = {name: batch.get_input(name) for name in names}
            return [subsample_block(columns, ordinals, row_count, _MAX_AVERAGED_ROWS)]

        parts = self.get_frame("partial dependence").reduce_blocks(sample_block, list.__add__)
        return {name: concatenate_columns([part[name] for part in parts]) for name in names}

    def _tabulate_dependence(self, name: str, sample: dict[str, Column]) -> Table:
        column, size = sample[name], len(sample[name])
        grid: Any
        values: Any
        if isinstance(column, Categorical):
            codes = np.unique(column.codes[column.codes >= 0])
            if not (column.declared or column.numeric):
                codes = codes[np.argsort(np.take(column.levels, codes))]
            grid, values = replace(column, codes=codes), [column.levels[code] for code in codes]
        else:
            levels = np.linspace(0, 1, _GRID_SIZE)
            grid = values = np.unique(np.nanquantile(column, levels, method="nearest"))
            if is_time_unit(unit := self.design.units.get(name)):
                milliseconds = np.rint(grid * 1000 * (SECONDS_PER_DAY if unit == DAYS else 1))
                values = milliseconds.astype("datetime64[ms]")
        grid_indices, rows = np.divmod(np.arange(len(grid) * size), size)
        columns = {key: each[rows] for key, each in sample.items()} | {name: grid[grid_indices]}
        means = self.predict(MemorySource(Chunk(columns, 0, len(rows)), self.design.units))
        return {"value": values, "estimate": means.reshape(-1, size).mean(axis=1)}

    def _plot_partial_dependence(self) -> Figure:
        """Plot the inputs of the most important terms."""
        terms = {term.label: term for term in self.design.terms}
        ranked = (terms[label] for label in self._tabulate_importance(0)["term"])
        nodes = tuple(self.design.variables[i].node for term in ranked for i in term.variables)
        sample = self._sample_inputs()
        names = list_input_names(nodes)[:_MAX_PANELS]
        curves = {name: self._tabulate_dependence(name, sample) for name in names}
        return plot_partial_dependence(curves, get_response_label(self))
