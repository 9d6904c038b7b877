"""The record of a stepwise search."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.reporting.page import Section
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.stepwise import Move, TermSearch
lazy from hatmatrix.reporting.canvas import plot_criterion


class SearchHistory(NamedTuple):
    """`steps` has the column `rss` for a linear model, and `deviance` for a GLM."""

    criterion: str
    steps: Table

    def extend_notes(self, model: LeastSquaresModel, notes: list[Note]) -> list[Note]:
        notes = notes + [Note("selection.unadjusted")] * (model.selection is None)
        is_forward, rank = self.steps["action"][1:2] == ["add"], model.solution.rank
        if not is_forward or 2 * rank <= model.n or model.n < 30:
            return notes
        return [Note("selection.too_many_added", column_count=rank, n=model.n), *notes]

    def build_section(self) -> Section:
        shown = ["action", "term", "df", "rss", "deviance"]
        shown += ["statistic", "p_value"] if self.criterion == "f" else [self.criterion]
        table = {name: self.steps[name] for name in shown if name in self.steps}
        return Section(f"Steps, by {self.criterion.upper()}", table)

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        name = "bic" if self.criterion == "bic" else "aic"
        x, y = self.steps["step"], self.steps[name]
        return {
            "steps": lambda: plot_criterion(x, y, x_label="Step", y_label=name.upper(), marks={})
        }


def tabulate_steps(
    search: TermSearch, moves: list[Move], labels: list[str], criteria: Table
) -> Table:
    """`criteria` has the columns that measure the fit after each move."""
    ranks = np.array([move.rank for move in moves])
    tests = [(np.nan, np.nan), *itertools.starmap(search.test_moves, itertools.pairwise(moves))]
    statistics, p_values = np.array(tests).T
    return {
        "step": np.arange(len(moves)),
        "action": ["start", *("add" if change > 0 else "drop" for change in np.diff(ranks))],
        "term": ["", *(labels[move.term] for move in moves[1:])],
        "df": np.abs(np.diff(ranks, prepend=ranks[0])),
        **criteria,
        "statistic": statistics,
        "p_value": p_values,
    }
