"""Paths of the lasso and elastic net, and their cross-validation.

With columns standardised by their population SD, and s that of y, each solution minimises

    RSS / 2n + penalty * sum_j factor_j (mix |b_j| + (1 - mix) b_j^2 / 2s).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.runtime.progress import track_progress
from hatmatrix.runtime.threads import map_on_threads, raise_if_cancelled
from hatmatrix.solvers.cross_validation import CrossValidation, map_folds, summarize_folds
from hatmatrix.solvers.elastic_net.problems import Problem, Splits

PATH_LENGTH = 100
_MIN_MIX = 1e-3  # pure ridge has no finite lambda_max, so it uses that of this mix
_MIN_STEP_RATIO = 0.7
_MIXES_PER_TASK = 10
_FOLD_TOLERANCE, _FINAL_TOLERANCE = 1e-7, 1e-10


@dataclass(frozen=True, eq=False)
class PathSolutions:
    """A row of `coef` per penalty, in the data's units, the intercept (perhaps 0) first.

    `optimality` is the worst violation of the optimality conditions, relative to lambda_max.
    """

    penalties: Floats
    coef: Floats
    optimality: float


@dataclass(frozen=True, eq=False)
class PenaltySearch:
    """Cross-validation with a row per mix and a column per penalty."""

    penalties: Floats
    scores: CrossValidation
    optimality: float

    @property
    def best_row(self) -> int:
        return int(np.argmin(self.scores.error.min(axis=1)))

    def get_scores(self, row: int) -> CrossValidation:
        return CrossValidation(self.scores.error[row], self.scores.std_error[row])

    @property
    def is_at_lower_edge(self) -> bool:
        return self.get_scores(self.best_row).best == self.penalties.shape[1] - 1


def build_default_penalties(problem: Problem, mixes: Sequence[float], is_wide: bool) -> Floats:
    """Return a row for each mix, decreasing geometrically from its lambda_max."""
    ratios = np.geomspace(1, 1e-2 if is_wide else 1e-4, PATH_LENGTH)
    return np.outer(problem.lambda_max / np.maximum(mixes, _MIN_MIX), ratios)


class _PenaltySequence:
    """The paths of several mixes, concatenated, with warm-start penalties in long gaps."""

    def __init__(self, lambda_max: float, mixes: Sequence[float], penalties: Floats) -> None:
        effective_mixes = np.maximum(mixes, _MIN_MIX)
        paths = list(
            map(_insert_warm_start_penalties, penalties, lambda_max / effective_mixes, strict=False)
        )
        self.steps, self.is_requested = map(np.concatenate, zip(*paths, strict=True))
        self.mixes = np.repeat(mixes, [len(steps) for steps, _ in paths])
        # At the end of a path, a tolerance relative to lambda_max could exceed the penalty.
        self.max_tolerance = 1e-3 * float((effective_mixes * penalties[:, -1]).min())

    def iterate_segments(
        self, problem: Problem, tolerance: float
    ) -> Iterator[tuple[slice, Ints, Floats, Floats | None, float]]:
        """Yield the indices, columns, slopes, intercepts and optimality of each segment."""
        tolerance = min(
            tolerance * problem.lambda_max, max(self.max_tolerance, 1e-12 * problem.lambda_max)
        )
        l1, l2 = self.steps * self.mixes, self.steps * (1 - self.mixes) / problem.scale_y
        step_count = requested_count = 0
        penalty = problem.penalty.with_steps(l1, l2)
        for columns, coefs, violations, intercepts in problem.solve(penalty, tolerance):
            raise_if_cancelled()
            keep = self.is_requested[step_count : step_count + len(coefs)]
            if count := int(np.count_nonzero(keep)):
                if problem.whitening is not None:
                    coefs = (problem.whitening[:, columns] @ coefs.T).T
                    columns = np.arange(coefs.shape[1])
                intercepts = None if intercepts is None else intercepts[keep]
                slopes = (coefs if count == len(keep) else coefs[keep]) / problem.scale[columns]
                max_violation = float(violations[keep].max()) / problem.lambda_max
                optimality = (
                    np.inf if np.isnan(max_violation) else max_violation
                )  # `max` would pass over NaN
                yield (
                    slice(requested_count, requested_count + count),
                    columns,
                    slopes,
                    intercepts,
                    optimality,
                )
            step_count, requested_count = step_count + len(keep), requested_count + count


def _insert_warm_start_penalties(penalties: Floats, lambda_max: float) -> tuple[Floats, Mask]:
    """Fill long gaps, as short steps are faster. Also return a mask of the given penalties."""
    previous = np.concatenate([[lambda_max], penalties[:-1]])
    inserted = []
    for index in np.flatnonzero(penalties < previous * _MIN_STEP_RATIO):
        candidates = min(previous[index], lambda_max) * _MIN_STEP_RATIO ** np.arange(1, 40)
        inserted.append(candidates[candidates > penalties[index]])
    steps = np.concatenate([penalties, *inserted])
    order = np.argsort(-steps, kind="stable")
    return steps[order], order < len(penalties)


def solve_path(problem: Problem, mix: float, penalties: Floats) -> PathSolutions:
    coef, max_violation = np.zeros((len(penalties), len(problem.scale) + 1)), 0.0
    sequence = _PenaltySequence(problem.lambda_max, [mix], penalties[None])
    with track_progress("Following the path", len(penalties)) as advance:
        for rows, columns, slopes, intercepts, optimality in sequence.iterate_segments(
            problem, _FINAL_TOLERANCE
        ):
            coef[rows, columns + 1] = slopes
            coef[rows, 0] = (
                problem.mean_y if intercepts is None else intercepts
            ) - slopes @ problem.centre[columns]
            max_violation = max(max_violation, optimality)
            advance(len(slopes))
    return PathSolutions(penalties, coef, max_violation)


def count_nonzero(problem: Problem, mixes: Sequence[float], penalties: Floats) -> Ints:
    """How many coefficients are not zero, for each mix and each of its penalties."""

    def count_batch(rows: slice) -> Ints:
        sequence, segment_counts = (
            _PenaltySequence(problem.lambda_max, mixes[rows], penalties[rows]),
            [],
        )
        for _, _, slopes, _, _ in sequence.iterate_segments(problem, _FOLD_TOLERANCE):
            segment_counts.append(np.count_nonzero(slopes, axis=1))
            advance(len(slopes))
        return np.concatenate(segment_counts)

    batches = [
        slice(index, index + _MIXES_PER_TASK) for index in range(0, len(mixes), _MIXES_PER_TASK)
    ]
    with track_progress("Following the paths", penalties.size) as advance:
        return np.concatenate(list(map_on_threads(count_batch, batches))).reshape(penalties.shape)


def search_penalties(
    splits: Splits, lambda_max: float, mixes: Sequence[float], penalties: Floats, may_grow: bool
) -> PenaltySearch:
    """Cross-validate. While the best is the smallest penalty, extend the grid geometrically."""
    result = _cross_validate(splits, lambda_max, mixes, penalties)
    if not may_grow:
        return result
    ratios = penalties[0, 1 : PATH_LENGTH // 3 + 1] / penalties[0, 0]
    for _ in range(3):
        # Below this error the fit is as good as exact, and rounding would make the choice.
        is_exact = result.scores.error.min() < 1e-9 * lambda_max**2
        if is_exact or not result.is_at_lower_edge:
            break
        extension = _cross_validate(splits, lambda_max, mixes, result.penalties[:, -1:] * ratios)
        scores = CrossValidation(
            np.hstack([result.scores.error, extension.scores.error]),
            np.hstack([result.scores.std_error, extension.scores.std_error]),
        )
        optimality = max(result.optimality, extension.optimality)
        result = PenaltySearch(
            np.hstack([result.penalties, extension.penalties]), scores, optimality
        )
    return result


def _cross_validate(
    splits: Splits, lambda_max: float, mixes: Sequence[float], penalties: Floats
) -> PenaltySearch:
    sequence = _PenaltySequence(lambda_max, mixes, penalties)

    def score_fold(fold: int, advance: Callable[..., None]) -> tuple[Floats, float]:
        problem, held_out_error = splits.build_fold_problem(fold)
        errors, max_violation = np.empty(penalties.size), 0.0
        for indices, columns, slopes, intercepts, optimality in sequence.iterate_segments(
            problem, _FOLD_TOLERANCE
        ):
            errors[indices], max_violation = (
                held_out_error(columns, slopes, intercepts),
                max(max_violation, optimality),
            )
            advance(len(slopes))
        return errors.reshape(penalties.shape), max_violation

    is_small = splits.is_small(penalties.size)
    scored = map_folds(score_fold, splits.fold_weights, penalties.size, is_small)
    errors, optimality = zip(*scored, strict=True)
    return PenaltySearch(penalties, summarize_folds(errors, splits.fold_weights), max(optimality))
