"""Rules that recognise a column's role from its name and values."""

import re
from collections.abc import Sequence

import numpy as np

from hatmatrix.analysis.input_table import InputTable
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.columns import convert_to_categorical, find_missing
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.normality import compute_skewness_and_kurtosis

# Each pattern matches a whole name, after conversion to snake case.
_NAME_PATTERNS = {
    "row_id": r"(.*_)?(id|uuid|key)|id_.*|idx|index|row(_?(names?|n[a-z]*))?|obs(ervation)?|case"
    r"|record|serial|no|nr|unnamed.*|column_\d+|.*(序号|编号|行号|学号|工号)|",
    "cluster": r"(.*_)?id|id_.*|(subject|subj|participant|patient|person|individual|respondent"
    r"|student|child|animal|mouse|rat|plant|tree|household|family|firm|company|school|hospital"
    r"|clinic|cent(er|re)|site|store|village|cluster|batch|litter|plot|user|customer)"
    r"(_?(id|no|nr|number|code))?|.*(编号|学号|工号|受试者|被试|患者|学校|医院)",
    "time": r"(.*_)?(year|yr|date|month|week|day|quarter|hour)|time(stamp)?|period|t"
    r"|年份?|月份?|日期|时间|季度",
    "year": r"(.*_)?(year|yr|date)|time|年份?|时间",
    "calendar": r"(.*_)?(month|mnth|quarter|season|weekday|hour|hr)|dow|day_of_week"
    r"|月份?|季度|季节|星期|小时",
    "code": r"(.*_)?(group|type|category|code|region|race|ethnicity|treatment|arm|condition|diet"
    r"|variety|species|block|brand|origin|district)|.*(组别|分组|类别|类型|地区|品种)",
    "count": r"(.*_)?(counts?|cnt|cases|events|visits|claims|deaths|accidents|defects|breaks"
    r"|calls|clicks)|(n|num|number|count)_.*|.*(次数|个数|人数|件数)",
    "proportion": r"(.*_)?(prop|proportion|fraction|share|rate|prevalence)(_.*)?|.*(率|比例|占比)",
}
MIN_CLUSTER_COUNT = 8
_MIN_TIME_POINTS = 8
_MAX_SERIAL_LABELS = 500
_MIN_YEAR, _MAX_YEAR = 1500, 2200
_MAX_SAMPLE_ROWS = 5000


def has_role_name(name: str, role: str) -> bool:
    snake_case = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_")
    return re.fullmatch(_NAME_PATTERNS[role], snake_case.lower()) is not None


def is_integer(values: Floats) -> bool:
    return not any((part % 1 > 0).any() for part in (values[:100], values))


def list_distinct_values(values: Floats) -> Floats:
    """Return the distinct finite values, from a sample if that already has many."""
    distinct = np.unique(values[:: 1 + len(values) // _MAX_SAMPLE_ROWS])
    distinct = np.unique(values) if len(distinct) < 50 else distinct
    return distinct[np.isfinite(distinct)]


def is_constant(table: InputTable, name: str) -> bool:
    """Whether all the values that are not missing are equal."""
    if (values := table.get_numbers(name)) is not None:
        return len(list_distinct_values(values)) == 1
    codes = convert_to_categorical(table.columns[name]).codes
    return bool(np.count_nonzero(np.bincount(codes[codes >= 0])) == 1)


def is_calendar_year(name: str, values: Floats) -> bool:
    return has_role_name(name, "year") and not ((values < _MIN_YEAR) | (values > _MAX_YEAR)).any()


def classify_response(name: str, y: Floats, has_offset: bool) -> str:
    """Return "binary", "count", "proportion" or "continuous" for the non-missing values `y`."""
    distinct = list_distinct_values(y)
    if len(distinct) == 2 and (distinct == (0, 1)).all():
        return "binary"
    if len(distinct) < 3 or y.min() < 0:
        return "continuous"
    if not is_integer(y):
        spans_range = y.min() < 0.2 and y.max() > 0.8
        is_proportion = y.max() <= 1 and (spans_range or has_role_name(name, "proportion"))
        return "proportion" if is_proportion else "continuous"
    if has_offset or has_role_name(name, "count"):
        return "count"
    # Rounded measurements and rating scales are far from 0, symmetric or underdispersed.
    is_small = y.min() == 0 or (y.mean() <= 20 and len(y) >= 30)
    is_skewed = compute_skewness_and_kurtosis(y)[0] > 0.2
    return "count" if is_small and is_skewed and y.var() > 0.7 * y.mean() else "continuous"


def find_time_column(table: InputTable, names: Sequence[str]) -> str | None:
    """Return a date column, a column of years, or an increasing column with a name such as `t`."""
    candidates: list[tuple[bool, bool, int, str]] = []
    for name in names:
        is_date = table.get_day_length(name) is not None
        if not (is_date or has_role_name(name, "time")):
            continue
        values = table.get_numbers(name)
        if values is None or len(list_distinct_values(values)) < _MIN_TIME_POINTS:
            continue
        steps = np.diff(values[np.isfinite(values)])
        is_sorted = bool((steps >= 0).all() or (steps <= 0).all())
        if is_calendar_year(name, values):
            is_time = is_sorted or len(np.unique(values)) == len(values)
        else:
            is_time = is_date or bool(steps.min() > 0.5 * np.median(steps) > 0)
        if is_time:
            candidates.append((not is_sorted, not is_date, len(candidates), name))
    return min(candidates)[-1] if candidates else None


def is_row_identifier(table: InputTable, name: str, y: Floats) -> bool:
    """Whether the column has a different label in nearly every row, or counts the rows."""
    if name in table.units:
        return False
    if (values := table.get_numbers(name)) is None:
        codes = convert_to_categorical(table.columns[name]).codes
        codes = codes[codes >= 0]
        return bool(np.count_nonzero(np.bincount(codes)) > max(0.9 * len(codes), 4))
    if not is_integer(values):
        return False
    if has_role_name(name, "row_id"):
        return len(np.unique(values)) > 0.9 * len(values)
    if len(values) < 20 or values[0] not in (0, 1) or (np.diff(values) != 1).any():
        return False
    # R writes its row names as "X". Another sequence is a predictor if the response follows it.
    is_present = np.isfinite(y)
    correlation = np.corrcoef(values[is_present], y[is_present])[0, 1] if np.nanstd(y) else 0.0
    return name == "X" or abs(correlation) * np.sqrt(is_present.sum()) < 2


def find_cluster_column(
    table: InputTable, names: Sequence[str], predictors: Sequence[str], y: Floats
) -> str | None:
    """Return the column that identifies repeatedly measured units. Of several, the coarsest."""
    candidates = []
    for name in names:
        values, is_named = table.get_numbers(name), has_role_name(name, "cluster")
        if name in table.units or (values is not None and not is_integer(values)):
            continue
        if not is_named and (has_role_name(name, "time") or has_role_name(name, "calendar")):
            continue
        codes = convert_to_categorical(table.columns[name]).codes
        if codes.min() < 0:
            continue
        codes = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
        if not MIN_CLUSTER_COUNT <= (count := codes.max() + 1) <= len(codes) / 1.5:
            continue
        others = [other for other in predictors if other != name]
        if is_named:
            is_cluster = True
        elif values is not None:
            is_cluster = _is_group_numbering(values, codes) and _has_group_effects(
                codes, _compute_rank_residuals(table, others, y), 3
            )
        else:
            is_cluster = name not in predictors or _has_serial_labels(table, name, codes)
            is_cluster = is_cluster and _has_group_effects(
                codes, _compute_rank_residuals(table, others, y), 0
            )
            is_cluster |= any(_is_panel_variable(table, other, codes) for other in others[:20])
        if is_cluster:
            candidates.append((not is_named, count, name))
    return min(candidates)[-1] if candidates else None


def _is_panel_variable(table: InputTable, name: str, codes: Ints) -> bool:
    """Whether the column is constant in each group, or indexes the occasions within groups."""
    values, group_count = table.get_numbers(name), codes.max() + 1
    if values is not None and len(list_distinct_values(values[:20_000])) > max(group_count, 1000):
        return False
    other = convert_to_categorical(table.columns[name])
    pair_count = len(np.unique(codes * (len(other.levels) + 1) + other.codes))
    if pair_count == group_count:
        return len(other.levels) > 1
    is_occasion = values is not None and len(other.levels) <= 2 * np.bincount(codes).max()
    return bool(is_occasion and pair_count == len(codes))


def _has_serial_labels(table: InputTable, name: str, codes: Ints) -> bool:
    """Whether the labels are one prefix and a number, such as S01, and come in runs."""
    levels = convert_to_categorical(table.columns[name]).levels
    is_contiguous = np.count_nonzero(np.diff(codes)) == codes.max()
    prefixes = {level.rstrip("0123456789") for level in levels}
    return bool(is_contiguous and len(prefixes) == 1 and len(levels) <= _MAX_SERIAL_LABELS)


def _is_group_numbering(values: Floats, codes: Ints) -> bool:
    """Whether the integers come in runs, or are consecutive with similar frequencies."""
    counts = np.bincount(codes)
    is_contiguous = np.count_nonzero(np.diff(codes)) == len(counts) - 1
    is_consecutive = len(counts) > 0.8 * np.ptp(values)
    return bool(is_contiguous or (is_consecutive and counts.max() <= 3 * np.median(counts)))


def _compute_rank_residuals(table: InputTable, names: Sequence[str], y: Floats) -> Floats:
    """Return the residuals of the ranks of `y` on the numeric columns, NaN in incomplete rows."""
    numbers = [x for name in names[:20] if (x := table.get_numbers(name)) is not None]
    ranks = np.where(np.isnan(y), np.nan, np.searchsorted(np.sort(y), y))
    matrix = np.column_stack([*numbers, ranks])
    sample = matrix[:: 1 + len(y) // _MAX_SAMPLE_ROWS]
    if len(sample := sample[np.isfinite(sample).all(axis=1)]) < 5 * matrix.shape[1]:
        return ranks
    sample = sample - sample.mean(axis=0)
    return ranks - matrix[:, :-1] @ np.linalg.lstsq(sample[:, :-1], sample[:, -1])[0]


def _has_group_effects(codes: Ints, y: Floats, degree: int) -> bool:
    """The lack-of-fit F test of a polynomial in the group's rank. With a positive `degree`, the
    means of adjacent groups must also be dissimilar, which those of a quantity are not."""
    is_present = np.isfinite(y)
    codes, y = codes[is_present], y[is_present]
    counts = np.bincount(codes)
    means = np.bincount(codes, y) / np.maximum(counts, 1)
    within = float(((y - means[codes]) ** 2).sum())
    means, counts = means[counts > 0], counts[counts > 0]
    df, df_within, ranks = len(means) - degree - 1, len(y) - len(means), np.arange(len(means))
    if df < 1 or df_within < 1 or not within:
        return False
    trend = np.polynomial.Polynomial.fit(ranks, means, degree, w=np.sqrt(counts))(ranks)
    statistic = float(counts @ (means - trend) ** 2) / df / (within / df_within)
    is_unordered = not degree or (np.diff(means) ** 2).mean() > means.var()
    return bool(is_unordered and compute_f_p_value(statistic, df, df_within) < 0.001)


def find_sparse_columns(
    table: InputTable, removable: Sequence[str], required: Sequence[str]
) -> dict[str, int]:
    """Return the missing counts of the columns to remove so that 60% of the rows are complete."""
    is_usable = np.ones(len(table), dtype=bool)
    for name in required:
        is_usable &= ~find_missing(table.columns[name])
    masks = {name: find_missing(table.columns[name]) & is_usable for name in removable}
    masks = {name: mask for name, mask in masks.items() if mask.any()}
    gap_counts, usable_count = sum(masks.values(), np.zeros(len(table), int)), is_usable.sum()
    sparse = {}
    for name in sorted(masks, key=lambda name: -masks[name].sum()):
        count = int(masks[name].sum())
        if np.count_nonzero(gap_counts) <= 0.4 * usable_count or count < 0.1 * usable_count:
            break
        sparse[name] = int(find_missing(table.columns[name]).sum())
        gap_counts -= masks[name]
    return sparse
