"""Stepwise selection of whole terms, from the moments of the full model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import fdtrc

from hatmatrix.core.moments import Moments
from hatmatrix.core.rank import compute_qr_factor
from hatmatrix.core.types import Floats
from hatmatrix.runtime.progress import track_progress
from hatmatrix.runtime.threads import limit_blas_threads
from hatmatrix.solvers.least_squares import solve_moments


def compute_rss_tolerance(moments: Moments) -> float:
    """The RSS below which a fit is exact to rounding error."""
    return (100 * float(moments.rank_tolerance.rounding_error[-1])) ** 2


class Move(NamedTuple):
    """A term added or dropped (-1 for the start), and the rank and RSS of the resulting model."""

    term: int
    rank: int
    rss: float


class TermSearch(ABC):
    """The models that a search can visit. `prerequisites` lists the terms that each term needs."""

    prerequisites: Sequence[set[int]]
    width: int

    @abstractmethod
    def refit(self, terms: set[int], term: int) -> Move:
        """Fit `terms` with `term` added or dropped, or unchanged if `term` is -1."""

    @abstractmethod
    def list_drops(self, terms: set[int]) -> list[Move]: ...

    @abstractmethod
    def list_additions(self, terms: set[int], rank: int) -> list[Move]: ...

    @abstractmethod
    def compute_loss(self, move: Move) -> float:
        """Return -2 log likelihood, up to a constant."""

    @abstractmethod
    def test_moves(self, first: Move, second: Move) -> tuple[float, float]:
        """Return the statistic and p-value that compare two nested models."""

    def list_removable(self, terms: set[int]) -> list[int]:
        return sorted(terms.difference(*(self.prerequisites[term] for term in terms)))

    def list_eligible(self, terms: set[int]) -> list[int]:
        pairs = enumerate(self.prerequisites)
        return [term for term, margins in pairs if term not in terms and margins <= terms]


class Candidates(TermSearch):
    """Each term's columns, and the terms that must be in the model before it can be.

    Of the moves that change one column only the best is offered, as no rule would select another.
    """

    def __init__(
        self, moments: Moments, columns: Sequence[range], prerequisites: Sequence[set[int]]
    ):
        self.moments, self.columns, self.prerequisites = moments, columns, prerequisites
        self.first_columns = np.array([term_columns[0] for term_columns in columns], np.intp)
        # Exact fits tie on RSS, so that the smallest of them is selected.
        self.min_rss = max(compute_rss_tolerance(moments), 1e-300)
        self.factor = moments.cholesky_factor[
            moments.cholesky_factor.any(axis=1)
        ]  # wide data leaves most rows empty
        self.width = len(self.factor)
        self.squares = np.einsum("ij,ij->j", self.factor, self.factor)

    def get_columns(self, terms: set[int]) -> list[int]:
        term_columns = [column for term in sorted(terms) for column in self.columns[term]]
        return [0, *term_columns] if self.moments.intercept else term_columns

    def refit(self, terms: set[int], term: int) -> Move:
        model = self.moments.select(self.get_columns((terms ^ {term}) - {-1}))
        return Move(term, model.rank, model.rss)

    def list_drops(self, terms: set[int]) -> list[Move]:
        removable = self.list_removable(terms)
        columns = self.get_columns(terms)
        model = self.moments.select(columns)
        if not terms or model.rank < len(columns):
            return [self.refit(terms, term) for term in removable]
        fit, indices = solve_moments(model), np.searchsorted(columns, self.first_columns)
        scalar_terms = [term for term in removable if len(self.columns[term]) == 1]
        rss_increases = fit.coef**2 / np.einsum(
            "ij,ij->i", fit.covariance_factor, fit.covariance_factor
        )
        moves = self._select_best_move(
            scalar_terms, model.rank - 1, fit.rss + rss_increases[indices[scalar_terms]]
        )
        for term in set(removable).difference(scalar_terms):
            width = len(self.columns[term])
            term_columns = slice(indices[term], indices[term] + width)
            factor = compute_qr_factor(fit.covariance_factor[term_columns].T)
            rss_increase = float((np.linalg.solve(factor.T, fit.coef[term_columns]) ** 2).sum())
            moves.append(Move(term, model.rank - width, fit.rss + rss_increase))
        return sorted(moves)

    def list_additions(self, terms: set[int], rank: int) -> list[Move]:
        eligible = self.list_eligible(terms)
        if not eligible or rank + 1 >= self.moments.row_count:
            return []
        columns = self.get_columns(terms)
        if rank < len(columns):
            columns = np.array(columns)[~self.moments.select(columns).aliased].tolist()
        scalar_terms = np.array(
            [term for term in eligible if len(self.columns[term]) == 1], np.intp
        )
        indices = self.first_columns[scalar_terms]
        basis = np.linalg.qr(self.factor[:, columns])[0]
        residuals = self.factor[:, np.append(indices, -1)]
        residuals -= basis @ (basis.T @ residuals)
        projected, y = residuals[:, :-1], residuals[:, -1]
        squares = np.einsum("ij,ij->j", projected, projected)
        # A nearly dependent column is refitted, which applies the rank tolerance.
        rounding_error = self.moments.rank_tolerance.rounding_error[indices]
        is_independent = squares > np.maximum(1e-8 * self.squares[indices], 1e6 * rounding_error**2)
        projected *= y @ projected / np.where(is_independent, squares, np.inf)
        projected -= y[:, None]
        rss = np.einsum("ij,ij->j", projected, projected)
        moves = self._select_best_move(scalar_terms[is_independent], rank + 1, rss[is_independent])
        moves += [
            self.refit(terms, term)
            for term in set(eligible) - set(scalar_terms[is_independent].tolist())
        ]
        return sorted(move for move in moves if rank < move.rank < self.moments.row_count)

    def _select_best_move(self, terms: Any, rank: int, rss: Floats) -> list[Move]:
        if not len(terms):
            return []
        best = np.maximum(rss, self.min_rss).argmin()
        return [Move(int(terms[best]), rank, float(rss[best]))]

    def compute_loss(self, move: Move) -> float:
        return self.moments.row_count * self._compute_log_rss(move)

    def test_moves(self, first: Move, second: Move) -> tuple[float, float]:
        small, large = sorted((first, second), key=lambda move: move.rank)
        df, df_residual = large.rank - small.rank, self.moments.row_count - large.rank
        if not df or df_residual <= 0:
            return np.nan, np.nan
        log_ratio = self._compute_log_rss(small) - self._compute_log_rss(large)
        statistic = math.expm1(min(max(log_ratio, 0), 600)) * df_residual / df
        return statistic, float(fdtrc(df, df_residual, statistic))

    def _compute_log_rss(self, move: Move) -> float:
        return math.log(max(move.rss, self.min_rss))


@dataclass(frozen=True)
class StepRule:
    """Moves must lower the loss plus `penalty` * rank or, with no penalty, pass a test."""

    penalty: float | None
    p_enter: float
    p_remove: float


def search_stepwise(
    candidates: TermSearch, start: set[int], may_add: bool, may_drop: bool, rule: StepRule
) -> tuple[set[int], list[Move]]:
    """The selected terms, and the sequence of moves."""
    terms, moves, visited = set(start), [candidates.refit(start, -1)], {frozenset(start)}
    with track_progress("Selecting terms") as advance, limit_blas_threads(candidates.width):
        while True:
            current = moves[-1]
            drops = candidates.list_drops(terms) if may_drop else []
            additions = candidates.list_additions(terms, current.rank) if may_add else []
            move = _choose_move(candidates, current, drops, additions, rule)
            if move is None or frozenset(terms ^ {move.term}) in visited:
                return terms, moves
            terms ^= {move.term}
            visited.add(frozenset(terms))
            moves.append(move)
            advance()


def _choose_move(
    candidates: TermSearch, current: Move, drops: list[Move], additions: list[Move], rule: StepRule
) -> Move | None:
    if redundant := [move for move in drops if move.rank == current.rank]:
        return redundant[-1]
    if (penalty := rule.penalty) is not None:

        def compute_criterion(move: Move) -> float:
            return candidates.compute_loss(move) + penalty * move.rank

        best = min([current, *drops, *additions], key=compute_criterion)
        return None if best is current else best

    def rank_move(move: Move) -> tuple[float, float]:
        statistic, p_value = candidates.test_moves(current, move)
        return p_value, -statistic  # p-values underflow to 0 long before the statistics tie

    if drops and rank_move(least_significant := max(drops, key=rank_move))[0] > rule.p_remove:
        return least_significant
    if additions and rank_move(best := min(additions, key=rank_move))[0] < rule.p_enter:
        return best
    return None
