"""Find the rows that summarize adjacent rows: totals, subtotals, means, SDs and extremes.

Each match is scored by the probability that ordinary data would produce it. That probability is
high for small counts, so they are reported only with evidence from many rows or columns.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats

_MAX_PROBABILITY = 1e-5  # of all the matches that are reported together
_MAX_ROW_PROBABILITY = 0.03
_MAX_CANDIDATES = 4
SCREENED_ROWS, _EDGE_ROWS = 2000, 8


def find_summary_rows(matrix: Floats) -> dict[int, str]:
    """Map the index of each summary row of `matrix` to the name of its statistic."""
    rows, summaries = np.flatnonzero(~np.isnan(matrix).all(axis=1)), dict[int, str]()
    matrix = matrix[rows] if len(rows) < len(matrix) else matrix
    with np.errstate(all="ignore"):
        while len(rows) > 3:
            units = _get_decimal_units(matrix[1:41]).min(axis=0)
            if not (found := _scan_rows(matrix, units)):
                reversed_rows = _scan_rows(matrix[::-1], units)
                found = {len(rows) - 1 - row: name for row, name in reversed_rows.items()}
            if not found:
                break
            summaries |= {int(rows[row]): name for row, name in found.items()}
            rows, matrix = np.delete(rows, list(found)), np.delete(matrix, list(found), axis=0)
    return dict(sorted(summaries.items()))


def may_have_summary_rows(columns: Sequence[Floats], is_first: bool, is_last: bool) -> bool:
    """Screen one block of a large file, to decide whether to search the whole file."""
    if is_first and is_last and len(columns[0]) <= SCREENED_ROWS:
        return bool(find_summary_rows(np.array(columns, float).T))
    if len(columns[0]) <= 2 * _EDGE_ROWS:
        return len(columns[0]) > 0
    columns = columns[:3]
    head = np.array([column[:SCREENED_ROWS] for column in columns], float).T
    with np.errstate(all="ignore"):
        high, low = (np.array([f.reduce(c) for c in columns], float) for f in (np.fmax, np.fmin))
        typical = np.nansum(abs(head), axis=0) / (abs(head) > 0).sum(axis=0)
        if (np.fmax(high, -low) > 300 * typical).any() or (is_first and find_summary_rows(head)):
            return True
        if not (is_first or is_last):
            return False
        edges = np.column_stack([np.r_[c[:_EDGE_ROWS], c[-_EDGE_ROWS:]] for c in columns])
        inner = np.array([column[_EDGE_ROWS:-_EDGE_ROWS][-20_000:] for column in columns], float)
        count = (inner == inner).sum(axis=1)
        mean = np.nansum(inner, axis=1) / count
        sd = np.sqrt(np.nansum((inner.T - mean) ** 2, axis=0) / count)
        error = 4 * sd / np.sqrt(count)
        matches = (abs(edges - mean) < error, abs(edges - sd) < error, edges == high, edges == low)
        is_outlier = (abs(edges - mean) > 10 * sd) & (sd > 0)
        return bool(is_outlier.any()) or any(match.all(axis=1).any() for match in matches)


def _scan_rows(matrix: Floats, units: Floats) -> dict[int, str]:
    """Return the most significant chain of blocks that are each followed by their summaries."""
    best: tuple[float, dict[int, str]] = (_MAX_PROBABILITY, {})
    for row in _list_candidates(matrix, units):
        probability, chain = _match_block(matrix, 0, row, [])
        outer_start = 0
        while chain and (start := next(reversed(chain)) + 1) < len(matrix) - 1:
            data_rows = [i for i in range(max(outer_start, start - 500), start) if i not in chain]
            links: list[tuple[float, dict[int, str]]] = []
            for stop in (start + 4 * row + 100, len(matrix)):
                ends = [] if links else _list_candidates(matrix[start:stop], units)
                matches = (_match_block(matrix, start, start + end, data_rows) for end in ends)
                links += [
                    each for each in matches if next(iter(each[1].values()), "") == chain[row]
                ]
            if np.array_equal(matrix[start], matrix[start + 1]) and matrix[start].any():
                links = links or [(1.0, {start + 1: "sum"})]  # The subtotal of a single row.
            if not links:
                break
            threshold = math.sqrt(min(match[0] for match in links))
            link_probability, link = min(links, key=lambda match: max(match[0], threshold))
            probability *= min(link_probability, 1)
            chain |= link
            outer_start = max(link) + 1 if "total" in link.values() else outer_start
        best = min(best, (probability, chain), key=lambda match: match[0])
        if best[0] < _MAX_PROBABILITY**6:
            break
    return best[1]


def _list_candidates(matrix: Floats, units: Floats) -> list[int]:
    """Return the rows that are closest to a statistic of all the rows above them."""
    if len(matrix) < 3:
        return []
    is_present, values = matrix == matrix, matrix[2:]
    filled = np.where(is_present, matrix, 0)
    counts, sums = is_present.cumsum(axis=0)[1:-1], filled.cumsum(axis=0)[1:-1]
    means = sums / counts
    sds = np.sqrt(((filled * filled).cumsum(axis=0)[1:-1] - sums * means) / (counts - 1))
    ratios = np.fmin(units / np.fmax(2.5 * sds, abs(values - means)), 1)
    tolerance = units + 0.005 * np.fmin(abs(values), units * counts * 100)
    is_sum = np.fmin(abs(values - sums), abs(2 * values - sums)) <= tolerance
    scores = np.where(is_sum, ratios, 1).prod(axis=1)
    tolerance, edge = np.fmax(units, 0.02 * sds) / 2, slice(-_EDGE_ROWS, None)
    is_match = ~(abs(values - means) > tolerance).any(axis=1)
    extremes = (f.accumulate(matrix)[1:-1] for f in (np.fmax, np.fmin))
    others = np.array([statistic[edge] for statistic in (sds, counts, *extremes)])
    is_match[edge] |= ~(abs(values[edge] - others) > tolerance[edge]).any(axis=2).all(axis=0)
    if is_match.any():
        evidence = np.where(is_present[2:], ratios, 1).prod(axis=1)
        scores = np.where(is_match, np.fmin(scores, evidence), scores)
    matches = np.flatnonzero(scores < _MAX_ROW_PROBABILITY)
    best = matches[scores[matches].argsort()[:_MAX_CANDIDATES]]
    return sorted({*(best + 2).tolist(), *(matches[-1:] + 2).tolist()})


def _match_block(
    matrix: Floats, start: int, stop: int, outer_rows: list[int]
) -> tuple[float, dict[int, str]]:
    """Match the rows from `stop` on against `matrix[start:stop]`, and against its outer block."""
    probability, matches, block = 1.0, dict[int, str](), matrix[start:stop]
    for row in range(stop, min(stop + _EDGE_ROWS, len(matrix))):
        score, name = _score_row(matrix, row, block)
        if matches and outer_rows and score >= _MAX_ROW_PROBABILITY:
            outer_block = np.vstack([matrix[outer_rows], block])
            score, name = _score_row(matrix, row, outer_block)[0], "total"
        # A further row may be the first data row of the next block, so it needs more evidence.
        limit = _MAX_ROW_PROBABILITY / (10 if matches and row < len(matrix) - 1 else 1)
        if score >= (_MAX_PROBABILITY if matches and name in ("sum", "total") else limit):
            break
        probability, matches[row] = probability * score, name
    is_at_end = len(matrix) - 1 in matches
    return probability * (1 if is_at_end or not matches else 10 * len(block)), matches


def _score_row(matrix: Floats, row: int, block: Floats) -> tuple[float, str]:
    """Return the probability that `matrix[row]` matches a statistic by chance, and its name."""
    evidence: dict[str, dict[float, float]] = {}
    match_counts = Counter[str]()
    column_count, has_label = 0, False
    units = _get_decimal_units(matrix[row])
    for index, (value, unit) in enumerate(zip(matrix[row], units, strict=True)):
        x = block[:, index][np.isfinite(block[:, index])]
        has_label |= value != value and len(x) == len(block)
        if not np.isfinite(value) or len(x) < 2:
            continue
        column_count += 1
        total, mean, sd, distance = x.sum(), x.mean(), x.std(ddof=1), abs(value - x.mean())
        statistics = {"sum": total, "total": total / 2, "mean": mean, "median": np.median(x)}
        statistics |= {"SD": sd, "population SD": x.std(), "variance": sd**2}
        statistics |= {"count": np.float64(len(x)), "maximum": x.max(), "minimum": x.min()}
        step = _get_lattice_step([value, *x[-30:]])
        nearby = matrix[max(row - 500, 0) : row + 500, index]
        frequency = ((nearby == value).sum() - 1) / len(nearby)
        # Sequences such as 1, 2, 3 and 1, 2, 3, 5 contain the sums of their earlier terms.
        steps = np.diff(matrix[max(row - 4, 0) : row + 2, index])
        is_monotonic = (steps >= 0).all() or (steps <= 0).all()
        is_sequence = is_monotonic and abs(value) <= 2.5 * abs(x).max()
        tail = min(1, max(abs(x - mean).max(), step, 0.1 * abs(mean)) / distance) ** 2
        tail /= len(x) if tail < 0.25 else 1
        for name, statistic in statistics.items():
            rounding = min(unit * math.sqrt(len(x)), 2e-3 * abs(value)) * (name in ("sum", "total"))
            if (error := abs(value - statistic)) <= 0.501 * unit + rounding:
                resolution = max(step, 2 * error, unit * (error > 1e-9 * unit))
                chance = resolution / max(2.5 * sd, distance)
                is_observed = name in ("maximum", "minimum", "median")
                chance = max(frequency, is_observed / len(x), min(1, chance * tail))
                chance = 1 if is_sequence and name != "mean" and "SD" not in name else chance
                # Columns that are linear functions of each other count once.
                evidence.setdefault(name, {})[round(distance / sd, 6) if sd else index] = chance
                match_counts[name] += 1
    scores = [(1.0, "")]
    for name, count in match_counts.items():
        # Rates, means and years in a row of totals are not sums. Other statistics match throughout.
        if count == column_count or name in ("sum", "total"):
            penalty = 1 if count == column_count else 10 * math.comb(column_count, count)
            scores.append((math.prod(evidence[name].values()) * penalty / 30**has_label, name))
    return min(scores, key=lambda score: score[0])


def _get_decimal_units(values: Floats) -> Any:
    """Return the value of the last decimal digit of each of `values`, from 1 down to 1e-9."""
    scaled = values[..., None] * 10.0 ** np.arange(9)
    return 0.1 ** (abs(scaled - np.rint(scaled)) > 1e-13 * abs(scaled)).sum(axis=-1)


def _get_lattice_step(values: list[float]) -> float:
    """Return the greatest common divisor of `values`, up to rounding error."""
    step, tolerance = 0.0, 1e-9 * max(map(abs, values))
    for value in map(abs, values):
        while value > tolerance:
            step, value = value, abs(math.remainder(step, value))
    return max(step, tolerance)
