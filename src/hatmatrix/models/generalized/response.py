"""The response of a model with a family: its encoding, validation and totals."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Variable
from hatmatrix.design.frame_builder import Split, build_model_frame
from hatmatrix.design.frequency import FREQUENCY, count_rows
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, format_list
from hatmatrix.families.exponential import Binomial, Distribution, Poisson
from hatmatrix.formula.parser import Call, Literal, Node, Sum
from hatmatrix.formula.terms import Formula
from hatmatrix.formula.values import InvalidValueError

#: The key of the extra that holds the trials of a `cbind` response that also has weights.
TRIALS = "(trials)"
_OUTCOME, _FAILURES = "(outcome)", "(failures)"


def build_family_frame(
    formula: Any, data: Any, distribution: Distribution, split: Split | None = None, **options: Any
) -> ModelFrame:
    """Call `build_model_frame`. A binomial response may be two labels, a proportion or
    `cbind(successes, failures)`, and becomes a proportion whose weight is the number of trials."""
    if not isinstance(distribution, Binomial):
        return build_model_frame(formula, data, split=split, **options)

    def split_response(parsed: Formula) -> tuple[Formula, Mapping[str, Node]]:
        # The response may be a factor, so it is read as an extra until its type is known.
        parsed, extras = split(parsed) if split else (parsed, {})
        return remove_response(parsed), {**extras, **_get_outcome_nodes(parsed.response)}

    frame = build_model_frame(formula, data, split=split_response, **options)
    return _convert_to_proportions(frame)


@functools.lru_cache(maxsize=128)
def remove_response(formula: Formula) -> Formula:
    return replace(formula, response=None)


def _get_outcome_nodes(response: Any) -> dict[str, Node]:
    if not (isinstance(response, Call) and response.function == "cbind"):
        return {_OUTCOME: response}
    if len(response.args) != 2 or response.keywords:
        raise HatmatrixError(f"Write {response.text} as cbind(successes, failures).")
    return dict(zip((_OUTCOME, _FAILURES), response.args, strict=True))


def _convert_to_proportions(frame: ModelFrame) -> ModelFrame:
    extras, variables = dict(frame.design.extras), frame.variables
    outcome, failures = extras.pop(_OUTCOME), extras.pop(_FAILURES, None)
    proportion, weights = outcome.node, variables.weights
    if failures is not None:
        trials = Sum(f"{proportion.text} + {failures.label}", (1, 1), (proportion, failures.node))
        proportion = Call(f"{proportion.text} / ({trials.text})", "/", (proportion, trials))
        if weights is not None:
            variables = replace(
                variables, auxiliary={**variables.auxiliary, TRIALS: Variable(trials)}
            )
        weights = trials if weights is None else Call(trials.text, "*", (weights, trials))
    elif outcome.levels:
        if len(outcome.levels) > 2:
            raise HatmatrixError(
                f"{outcome.label} has the levels {format_list(outcome.levels)}, but the binomial "
                f"family takes two. Name the event, as in "
                f"({outcome.label} == {outcome.levels[-1]!r}) ~ ..."
            )
        if outcome.levels != ("FALSE", "TRUE"):
            event = Literal(repr(outcome.levels[1]), outcome.levels[1])
            proportion = Call(f"{proportion.text} == {event.text}", "==", (proportion, event))
    design = replace(frame.design, response=proportion, extras=extras)
    variables = replace(variables, response=proportion, weights=weights)
    return ModelFrame(design, frame.source, variables, splits=frame.splits)


def check_response(batch: Batch, distribution: Distribution) -> Floats:
    """Return the block's response, or raise an error that names the first invalid row."""
    assert batch.y is not None and batch.design.response is not None
    if np.count_nonzero(is_invalid := distribution.find_invalid_responses(batch.y)):
        row, name = int(is_invalid.argmax()), batch.design.response.text
        raise InvalidValueError(
            f"The {distribution.name} family needs {name} to be {distribution.support}, but it is "
            f"{batch.y[row]:g}",
            int(batch.positions[row]) - batch.chunk.start,
        )
    return batch.y


def sum_saturated_log_likelihood(
    batch: Batch, distribution: Distribution, dispersion: float = 1.0, is_count: bool = False
) -> float:
    """A weight is a precision, but multiplies the log likelihood of a `cbind` or count response."""
    assert batch.y is not None
    weights = np.ones(len(batch)) if batch.weights is None else batch.weights
    copies = batch.extras.get(FREQUENCY)
    if is_count or TRIALS in batch.extras:
        copies = weights / batch.extras.get(TRIALS, 1.0)
    precisions = weights if copies is None else weights / copies
    terms = distribution.compute_saturated_log_likelihood(batch.y, precisions, dispersion)
    return float(terms.sum() if copies is None else copies @ terms)


class BlockTotals(NamedTuple):
    """`deviance` is taken about the block's own `mean`. The log likelihoods are saturated ones,
    for a response that is a rate and for one that is a count."""

    row_count: float = 0.0
    weight: float = 0.0
    mean: float = 0.0
    offset_sum: float = 0.0
    deviance: float = 0.0
    log_likelihood: float = 0.0
    count_log_likelihood: float = 0.0
    fraction_count: float = 0.0


def summarize_response(batch: Batch, distribution: Distribution) -> BlockTotals:
    y = check_response(batch, distribution)
    if not len(y):
        return BlockTotals()
    weights = np.ones(len(y)) if batch.weights is None else batch.weights
    weight, mean, deviance = np.add.reduce(weights), y[0], 0.0
    if np.count_nonzero(y != mean):
        mean = weights @ y / weight
        deviance = float(weights @ distribution.compute_deviance(y, mean))
    offset_sum = 0.0 if batch.offset is None else float(weights @ batch.offset)
    fraction_count, likelihoods = int(np.count_nonzero(y != np.rint(y))), (0.0, 0.0)
    if distribution.has_fixed_dispersion and (
        fraction_count or not isinstance(distribution, Binomial)
    ):
        as_rate = as_count = sum_saturated_log_likelihood(batch, distribution)
        if isinstance(distribution, Poisson) and batch.weights is not None:
            as_count = sum_saturated_log_likelihood(batch, distribution, is_count=True)
        likelihoods = as_rate, as_count
    row_count = count_rows(batch)
    return BlockTotals(row_count, weight, mean, offset_sum, deviance, *likelihoods, fraction_count)


@dataclass(frozen=True)
class ResponseSummary:
    """`deviance` is that of a constant mean. `log_likelihood` is the saturated one, if the
    dispersion is fixed. The weights of a Poisson response that is not `is_integer` are
    exposures."""

    row_count: int
    weight: float
    mean: float
    mean_offset: float
    deviance: float
    log_likelihood: float
    is_integer: bool

    @classmethod
    def from_blocks(cls, blocks: list[BlockTotals], distribution: Distribution) -> ResponseSummary:
        total = blocks[0]
        mean, deviance = total.mean, total.deviance
        if len(blocks) > 1:
            columns = np.array([block for block in blocks if block.weight]).T
            total, (_, weights, means) = BlockTotals(*columns.sum(axis=1)), columns[:3]
            mean, deviance = means[0], total.deviance
            if np.ptp(means):
                # A deviance is a Bregman divergence, so it splits within and between blocks.
                mean = weights @ means / total.weight
                deviance += weights @ distribution.compute_deviance(means, mean)
        is_integer = not total.fraction_count
        return cls(
            int(total.row_count),
            float(total.weight),
            float(mean),
            float(total.offset_sum / total.weight),
            float(deviance),
            float(total.count_log_likelihood if is_integer else total.log_likelihood),
            is_integer,
        )
