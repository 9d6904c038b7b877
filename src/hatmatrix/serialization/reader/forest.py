"""Read a random forest."""

import math

import numpy as np

from hatmatrix.families.exponential import Binomial
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.family_errors import FamilyErrors
from hatmatrix.models.forest.fit import ForestFit
from hatmatrix.models.forest.trees import LEAF, ForestPredictor, Trees
from hatmatrix.serialization.matrices import check
from hatmatrix.serialization.reader.common import read_fit_fields, require_type
from hatmatrix.serialization.schema.model import Model
from hatmatrix.serialization.schema.predictor import Forest

_SCORE_NAMES = {"gaussian": {"sigma", "r_squared"}, "binomial": {"log_loss", "auc"}}


def read_forest(model: Model) -> ForestFit:
    saved, fields = require_type("predictor", model.predictor, Forest), read_fit_fields(model)
    family, is_weighted = model.family.distribution, model.statistics.weighted
    check(set(saved.scores) == _SCORE_NAMES.get(family), f"scores do not match family {family!r}")
    sigma = saved.scores.get("sigma", 1.0)
    check(0 <= sigma < math.inf, f"scores.sigma is {sigma}")
    trees = _read_trees(saved, len(fields["design"].names) - fields["design"].intercept)
    errors = ErrorStructure(is_weighted)
    if family == "binomial":
        leaves = trees.values[trees.columns == LEAF]
        check(((leaves > 0) & (leaves < 1)).all(), "a leaf is not a probability")
        errors = FamilyErrors(is_weighted, Binomial())
    predictor = ForestPredictor(trees=trees, sigma=sigma, errors=errors)
    return ForestFit(**fields, predictor=predictor, scores=saved.scores)


def _read_trees(saved: Forest, column_count: int) -> Trees:
    """Each child must follow its parent within the same tree, so every traversal ends at a leaf."""
    roots, columns, right = (
        np.frombuffer(part, "<i4").astype(np.intp)
        for part in (saved.roots, saved.columns, saved.right_children)
    )
    values = np.frombuffer(saved.values, "<f8").astype(np.float64)
    check(len(columns) == len(right) == len(values), "the node arrays differ in length")
    check(np.isfinite(values).all(), "predictor.values has non-finite values")
    sizes = np.diff(roots, append=len(values))
    is_valid = len(roots) > 0 and roots[0] == 0 and (sizes > 0).all()
    check(is_valid, "predictor.roots must increase from 0 and stay below the number of nodes")
    is_valid = ((columns >= LEAF) & (columns < column_count)).all()
    check(is_valid, f"predictor.columns must be from {LEAF} to {column_count - 1}")
    is_ordered = (right > np.arange(len(right)) + 1) & (right < (roots + sizes).repeat(sizes))
    is_valid = is_ordered[columns != LEAF].all()
    check(is_valid, "predictor.right_children must follow the left child within its tree")
    return Trees(roots, columns, values, right)
