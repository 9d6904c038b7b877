"""Stepwise selection for a GLM, by refitting the candidate models."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hatmatrix.core.moments import Moments
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.family import Family
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.selection import SelectionAdjustment
from hatmatrix.models.generalized.estimation import Likelihood, fit_family
from hatmatrix.models.generalized.fit import GeneralizedFit, build_generalized_fit
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.selection.adjustment import adjust_for_subset_search
from hatmatrix.models.selection.history import SearchHistory, tabulate_steps
from hatmatrix.models.selection.selected import find_prerequisites
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.least_squares import solve_moments
from hatmatrix.solvers.stepwise import Move, TermSearch
from hatmatrix.solvers.weighted_least_squares import WorkingTransform


class _Scores(NamedTuple):
    """`loss` is -2 log likelihood, or else the deviance over the full model's dispersion."""

    loss: float
    dispersion: float


class GeneralizedCandidates(TermSearch):
    """The `rss` of a move is its deviance."""

    def __init__(self, frame: ModelFrame, family: Family, estimate_theta: bool) -> None:
        self.frame, self.family, self.estimate_theta = frame, family, estimate_theta
        self.prerequisites: list[set[int]] = find_prerequisites(frame.design, numeric_margins=True)
        self.width = len(frame.design.names)
        self._moves: dict[frozenset[int], Move] = {}
        self._scores: dict[tuple[int, float], _Scores] = {}
        self._last_drops: dict[int, tuple[frozenset[int], float]] = {}
        self._full_dispersion: float | None = None

    def fit_terms(self, terms: set[int]) -> tuple[ModelFrame, LeastSquaresModel, Likelihood]:
        frame = self.frame.replace_design(self.frame.design.select_terms(sorted(terms)))
        return frame, *fit_family(frame, self.family, self.estimate_theta)

    def refit(self, terms: set[int], term: int) -> Move:
        if (key := frozenset((terms ^ {term}) - {-1})) not in self._moves:
            _, model, likelihood = self.fit_terms(set(key))
            if not (likelihood.converged and (likelihood.deviance or model.fixed_sigma)):
                raise HatmatrixError(
                    f"The fit of {model.formula!r} is exact or did not converge, so the search "
                    "has no criterion. Use fewer terms, or lasso."
                )
            if math.isnan(loss := -2 * likelihood.log_likelihood):
                loss = likelihood.deviance / self._get_full_dispersion()
            self._moves[key] = move = Move(term, model.solution.rank, likelihood.deviance)
            self._scores[move[1:]] = _Scores(loss, model.estimates.sigma**2)
        return self._moves[key]._replace(term=term)

    def list_drops(self, terms: set[int]) -> list[Move]:
        """The loss without a term is at least that of any larger model without it. So a column
        needs no refit while that bound exceeds the loss without another column."""
        term_columns = [term.columns for term in self.frame.design.terms]
        rank = self.refit(terms, -1).rank
        is_full_rank = rank == 1 + sum(len(term_columns[term]) for term in terms)

        def get_lower_bound(term: int) -> float:
            superset, loss = self._last_drops.get(term, (frozenset(), -math.inf))
            return loss if is_full_rank and terms <= superset else -math.inf

        moves, min_loss = [], math.inf
        for term in sorted(self.list_removable(terms), key=get_lower_bound):
            is_scalar = len(term_columns[term]) == 1
            if not (is_scalar and get_lower_bound(term) > min_loss):
                moves.append(self.refit(terms, term))
                self._last_drops[term] = frozenset(terms), (loss := self.compute_loss(moves[-1]))
                min_loss = min(min_loss, loss) if is_scalar else min_loss
        return sorted(moves)

    def list_additions(self, terms: set[int], rank: int) -> list[Move]:
        term_columns = [term.columns for term in self.frame.design.terms]
        moves = [
            self.refit(terms, term)
            for term in self.list_eligible(terms)
            if rank + len(term_columns[term]) < self.frame.n
        ]
        return [move for move in moves if move.rank > rank]

    def compute_loss(self, move: Move) -> float:
        return self._scores[move[1:]].loss

    def test_moves(self, first: Move, second: Move) -> tuple[float, float]:
        small, large = sorted((first, second), key=lambda move: move.rank)
        if not (df := large.rank - small.rank):
            return math.nan, math.nan
        if self.family.distribution.has_fixed_dispersion:
            statistic = max(self.compute_loss(small) - self.compute_loss(large), 0.0)
            return statistic, compute_f_p_value(statistic / df, df, math.inf)
        statistic = max(small.rss - large.rss, 0.0) / df / self._scores[large[1:]].dispersion
        return statistic, compute_f_p_value(statistic, df, self.frame.n - large.rank)

    def build_fit(
        self, terms: set[int], moves: list[Move], criterion: str, adjust_for_selection: bool
    ) -> GeneralizedFit:
        design, (frame, model, likelihood) = self.frame.design, self.fit_terms(terms)
        if adjust_for_selection:
            model = replace(model, selection=self._adjust_for_search(model, terms))
        labels = [term.label for term in design.terms]
        steps = tabulate_steps(self, moves, labels, self._tabulate_criteria(moves))
        training = replace(summarize_training(self.frame), candidate_inputs=design.inputs)
        fit = build_generalized_fit(model, likelihood, training, frame)
        return replace(fit, search=SearchHistory(criterion, steps))

    def _tabulate_criteria(self, moves: list[Move]) -> Table:
        has_scale = self.estimate_theta or not self.family.distribution.has_fixed_dispersion
        counts = np.array([move.rank + has_scale for move in moves])
        losses = np.array([self.compute_loss(move) for move in moves])
        return {
            "deviance": np.array([move.rss for move in moves]),
            "aic": losses + 2 * counts,
            "bic": losses + math.log(self.frame.n) * counts,
        }

    def _adjust_for_search(self, model: LeastSquaresModel, terms: set[int]) -> SelectionAdjustment:
        """Apply the linear adjustment to the working problem at the model without terms.

        Its overall F test is then the score test, which holds its level where the likelihood
        ratio of the full model does not, and which exists under separation.
        """
        design, moments = self.frame.design, self._compute_score_moments()
        columns = [0, *itertools.chain(*(design.terms[term].columns for term in sorted(terms)))]
        selected = moments.select(columns)
        adjustment = adjust_for_subset_search(
            design, moments, self.prerequisites, selected, solve_moments(selected)
        )
        # The selection lowers the Pearson statistic by the same factor as the working RSS.
        sigma = model.fixed_sigma or adjustment.sigma * math.sqrt(model.solution.rss / selected.rss)
        omitted_variance = adjustment.omitted_variance * moments.weight / model.moments.weight
        return replace(adjustment, sigma=sigma, omitted_variance=omitted_variance)

    def _compute_score_moments(self) -> Moments:
        _, null, likelihood = self.fit_terms(set())
        coefficients = np.append(null.solution.coef, np.zeros(self.width - 1))
        transform = WorkingTransform(likelihood.family, np.zeros(self.width + 1), coefficients)
        return self.frame.map_blocks(transform).compute_moments()

    def _get_full_dispersion(self) -> float:
        if self._full_dispersion is None:
            self._full_dispersion = fit_family(self.frame, self.family)[0].estimates.sigma ** 2
        return self._full_dispersion
