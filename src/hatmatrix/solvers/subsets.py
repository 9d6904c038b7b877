"""The subset of terms with the least RSS at each size, by branch and bound.

A node of the search holds some fixed terms, an ordered list of free ones, and the triangular factor
of [free columns, y] with the fixed ones projected out. Every leading run of the list is a model
whose RSS can be read off the last column. Child i fixes the terms before i and drops term i, so no
model is visited twice. Dropping never lowers the RSS, which is the bound (Gatu and Kontoghiorghes,
2006). All updates are rotations, so collinear columns cost no more digits than in a plain fit.
"""

from collections.abc import Sequence

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import kernel
from hatmatrix.runtime.progress import track_progress
from hatmatrix.runtime.threads import raise_if_cancelled

MAX_TERMS = 50
MAX_COLUMNS = 400
_INITIAL_WORK_LIMIT, _MAX_WORK_LIMIT = 1e5, 1e8
_WORK_LIMIT_GROWTH = 1.1
_MIN_TERMS_TO_SORT = 20  # free terms; in smaller subtrees sorting costs more than it saves
_index = np.uintp  # a possibly negative index stops vectorisation


def find_best_subsets(
    factor: Floats,
    widths: Sequence[int],
    prerequisites: Sequence[set[int]],
    max_size: int,
    tolerance: float,
) -> list[tuple[int, list[int], float]]:
    """(columns, terms, RSS) for each count of columns up to `max_size`.

    `factor` is triangular, for [X y] with X at unit length and each term's columns adjacent. A
    term requires its `prerequisites`. Subsets with a pivot below `tolerance` are skipped, and so
    is a size whose RSS exceeds that of a smaller one.
    """
    count, dimension = len(widths), len(factor)
    factors, term_lists = (
        np.zeros((count + 2, dimension, dimension)),
        np.zeros((count + 2, count), np.int64),
    )
    factors[0], term_lists[0] = factor, np.arange(count)
    nodes = np.zeros((count + 1, 5), np.int64)
    nodes[0] = count, dimension - 1, 0, 0, -1
    rss, bound = np.full((2, dimension + 1), np.inf)
    bound[max_size + 1 :] = -1.0
    members = np.zeros(dimension + 1, np.int64)
    masks = np.array([sum(1 << term for term in terms) for terms in prerequisites], np.int64)
    # The kernel returns after `work` operations, so that the search can be interrupted.
    depth, work = 0, _INITIAL_WORK_LIMIT
    state = factors, term_lists, nodes, np.array(widths, np.int64), masks, rss, bound, members
    with track_progress("Searching subsets") as advance:
        while depth >= 0:
            raise_if_cancelled()
            depth = _search_tree(depth, *state, np.zeros(count), tolerance, work)
            work = min(_WORK_LIMIT_GROWTH * work, _MAX_WORK_LIMIT)
            advance()
    rss_tolerance = 1e-12 * float(factor[:, -1] @ factor[:, -1])
    candidates = zip(
        range(max_size + 1), members.tolist(), rss.tolist(), bound.tolist(), strict=False
    )
    return [
        (size, [term for term in range(count) if mask >> term & 1], min_rss)
        for size, mask, min_rss, best in candidates
        if min_rss < np.inf and min_rss <= best + rss_tolerance
    ]


@kernel(fastmath={"contract"})
def _apply_givens_rotation(factor: Floats, row: int, column: int, dimension: int) -> None:
    """Zero factor[row + 1, column] against the entry above it."""
    upper, lower = factor[row, column], factor[row + 1, column]
    if lower != 0:
        length = np.sqrt(upper * upper + lower * lower)
        cos, sin = upper / length, lower / length
        for j in range(_index(column), _index(dimension)):
            upper, lower = factor[row, j], factor[row + 1, j]
            factor[row, j], factor[row + 1, j] = (
                cos * upper + sin * lower,
                cos * lower - sin * upper,
            )
        factor[row + 1, column] = 0.0


@kernel()
def _drop_columns(parent: Floats, dimension: int, begin: int, width: int, child: Floats) -> float:
    """Project out the columns before `begin` and drop the next `width`; the RSS that results."""
    remaining, skipped = dimension - begin - width, _index(begin + width)
    for i in range(dimension - begin):
        for j in range(_index(max(i - width, 0)), _index(remaining)):
            child[i, j] = parent[begin + i, skipped + j]
    for j in range(remaining):
        for i in range(j + width - 1, j - 1, -1):
            _apply_givens_rotation(child, i, j, remaining)
    return child[remaining - 1, remaining - 1] ** 2


@kernel()
def _sort_terms(
    factor: Floats,
    dimension: int,
    terms: Ints,
    count: int,
    widths: Ints,
    costs: Floats,
    scratch: Floats,
) -> None:
    """Sort by decreasing RSS on removal, so that the largest subtrees have the highest bounds."""
    begin = 0
    for i in range(count):
        costs[i] = _drop_columns(factor, dimension, begin, widths[terms[i]], scratch)
        begin += widths[terms[i]]
    end = 0
    for i in range(count):
        width = widths[terms[i]]
        end += width
        index, begin = i, end - width
        while index > 0 and costs[index] > costs[index - 1]:
            swapped_width = widths[terms[index - 1]]
            for first in range(begin, begin + width):
                for j in range(first - 1, first - 1 - swapped_width, -1):
                    factor[j + 1, j] = 0.0
                    for row in range(j + 2):
                        factor[row, j], factor[row, j + 1] = factor[row, j + 1], factor[row, j]
                    _apply_givens_rotation(factor, j, j, dimension)
            costs[index - 1], costs[index] = costs[index], costs[index - 1]
            terms[index - 1], terms[index] = terms[index], terms[index - 1]
            index, begin = index - 1, begin - swapped_width


@kernel()
def _record_subset(
    value: float,
    size: int,
    mask: int,
    prerequisites: Ints,
    rss: Floats,
    bound: Floats,
    members: Ints,
) -> None:
    for term in range(len(prerequisites)):
        if mask >> term & 1 and prerequisites[term] & ~mask:
            return
    rss[size], members[size] = value, mask
    for larger in range(size, len(bound)):
        bound[larger] = min(bound[larger], value)


@kernel()
def _search_tree(
    depth: int,
    factors: Floats,
    term_lists: Ints,
    nodes: Ints,
    widths: Ints,
    prerequisites: Ints,
    rss: Floats,
    bound: Floats,
    members: Ints,
    costs: Floats,
    tolerance: float,
    max_work: float,
) -> int:
    """Search for `max_work` operations, and return the depth to resume from, or -1 at the end.

    A row of `nodes` is: free terms, free columns, fixed columns, fixed terms as bits, and the
    count of children still to visit (-1 on arrival).
    """
    work = 0
    while depth >= 0 and work < max_work:
        count, free, fixed = nodes[depth, 0], nodes[depth, 1], nodes[depth, 2]
        factor, terms, pending = factors[depth], term_lists[depth], nodes[depth, 4]
        lower_bound = factor[free, free] ** 2
        if pending < 0:
            work += free * free + 100
            if depth == 0 or (
                count > _MIN_TERMS_TO_SORT and lower_bound < bound[fixed + 1 + free // 5]
            ):
                _sort_terms(factor, free + 1, terms, count, widths, costs, factors[depth + 1])
                work += count * free * free
            end, mask, pending = 0, nodes[depth, 3], 0
            while pending < count and lower_bound < bound[fixed + end + 1] * (1 + 1e-9):
                term, independent = terms[pending], True
                pending += 1
                for row in range(end, end + widths[term]):
                    independent &= abs(factor[row, row]) > tolerance
                end, mask = end + widths[term], mask | 1 << term
                if not independent:
                    break
                value = 0.0
                for row in range(end, free + 1):
                    value += factor[row, free] ** 2
                if value < rss[fixed + end]:
                    _record_subset(value, fixed + end, mask, prerequisites, rss, bound, members)
            pending = min(pending, count - 1)
        if pending == 0:
            depth -= 1
            continue
        nodes[depth, 4] = pending = pending - 1
        begin, mask = 0, nodes[depth, 3]
        for i in range(pending):
            begin, mask = begin + widths[terms[i]], mask | 1 << terms[i]
        width, upper_bound = widths[terms[pending]], bound[fixed + begin + 1]
        if (
            lower_bound < upper_bound
            and _drop_columns(factor, free + 1, begin, width, factors[depth + 1]) < upper_bound
        ):
            depth += 1
            for i in range(pending + 1, count):
                term_lists[depth, i - pending - 1] = terms[i]
            nodes[depth, 0], nodes[depth, 1] = count - pending - 1, free - begin - width
            nodes[depth, 2], nodes[depth, 3], nodes[depth, 4] = fixed + begin, mask, -1
    return depth
