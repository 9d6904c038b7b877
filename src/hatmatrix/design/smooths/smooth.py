"""A smooth constructed from data: its marginal bases and their evaluation as sparse rows."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.banded import Band, pad_column_count
from hatmatrix.core.types import Floats, Mask
from hatmatrix.design.design import Variable
from hatmatrix.design.smooths.basis import KINDS, Basis, Shrunk
from hatmatrix.design.smooths.specification import MAX_SIZE, Margin, SmoothSpec, get_group_key
from hatmatrix.design.smooths.splines import CubicSpline, ShrunkSpline
from hatmatrix.design.smooths.thin_plate import ThinPlate
from hatmatrix.design.smooths.unique_points import Points
from hatmatrix.errors import HatmatrixError, check_count

type Extras = Mapping[str, Any]

# The step of a central difference, relative to the range of the variable.
_DIFFERENCE_STEP = 1e-5


def stack_columns(extras: Extras, names: Sequence[str]) -> Floats:
    """Return the numeric variables `names` as the columns of a matrix."""
    if len(names) == 1:
        return extras[names[0]][:, None]
    return np.column_stack([extras[name] for name in names])


def evaluate_basis(basis: Basis, x: Floats) -> Band:
    if isinstance(values := basis.evaluate(x), Band):
        return values
    if np.ndim(values) != 2 or len(values) != len(x):  # the kernels do not check bounds
        raise HatmatrixError(f"{type(basis).__name__}.evaluate must give a row for each row of x.")
    return Band.from_matrix(np.asarray(values))


def _differentiate_basis(basis: Basis, x: Floats, axis: int, step: float) -> Band:
    if (exact := basis.differentiate(x, axis)) is not None:
        return exact
    above, below = (x + sign * step * np.eye(x.shape[1])[axis] for sign in (1, -1))
    difference = evaluate_basis(basis, above).to_dense() - evaluate_basis(basis, below).to_dense()
    return Band.from_matrix(difference / (above - below)[:, axis, None])


@dataclass(frozen=True, eq=False)
class Smooth:
    """A basis and its dimension for each margin, or for a random effect the levels of its factors.

    `bounds` has the minimum and maximum of each numeric variable.
    """

    spec: SmoothSpec
    bases: tuple[Basis, ...]
    sizes: tuple[int, ...]
    bounds: dict[str, Floats]
    groups: dict[str, tuple[str, ...]]
    by_levels: tuple[str, ...]

    @property
    def level_count(self) -> int:
        return len(self.by_levels) or 1

    @property
    def coefficient_count(self) -> int:
        """The number of coefficients before constraints."""
        return math.prod(self.sizes) * self.level_count

    @functools.cached_property
    def column_count(self) -> int:
        """The number of columns of the sparse basis, for all levels of `by`."""
        if self.spec.is_random:
            return pad_column_count(self.sizes[0]) * self.level_count
        return self.evaluate_without_by(self.bounds)[0].columns * self.level_count

    def count_added_coefficients(self, sizes: Sequence[int]) -> int:
        """Return the number of coefficients that basis dimensions `sizes` would add."""
        return math.prod(sizes) * self.level_count - self.coefficient_count

    def build_grid(self, name: str, count: int) -> Floats:
        """Return `count` evenly spaced values over the range of the variable `name`."""
        return np.linspace(self.bounds[name][0], self.bounds[name][1], count)

    def evaluate(self, extras: Extras) -> tuple[Band, list[Band]]:
        """Return the sparse rows, and for ti() the marginal bases, which are centred separately."""
        product, margins = self.evaluate_without_by(extras)
        return self._apply_by(product, extras), margins

    def differentiate(self, extras: Extras, rates: Mapping[str, Floats]) -> Band:
        """Return the derivative of the sparse rows, given the derivatives `rates` of the extras."""
        product, by = self.evaluate_without_by(extras)[0], self.spec.by
        parts = [
            self._apply_by(self._differentiate_in(extras, name).scale_rows(rates[name]), extras)
            for name in self.bounds
            if name in rates
        ]
        if by and by in rates and not self.by_levels:
            parts.append(product.scale_rows(rates[by]))
        if not parts:
            return Band(product.starts[:0], product.values[:0], self.column_count)
        return functools.reduce(operator.add, parts)

    def _differentiate_in(self, extras: Extras, name: str) -> Band:
        """Return the partial derivative of `evaluate_without_by` in the variable `name`."""
        if self.spec.is_random:
            return self._build_indicators({**extras, name: np.ones(len(extras[name]))})
        factors = []
        for basis, margin in zip(self.bases, self.spec.margins, strict=True):
            x = stack_columns(extras, margin.variables)
            if name in margin.variables:
                step = _DIFFERENCE_STEP * np.ptp(self.bounds[name])
                factors.append(_differentiate_basis(basis, x, margin.variables.index(name), step))
            else:
                factors.append(evaluate_basis(basis, x))
        return functools.reduce(Band.multiply_rowwise, factors)

    def _apply_by(self, band: Band, extras: Extras) -> Band:
        if (by := self.spec.by) and self.by_levels:
            return band.expand_by_level(extras[by].codes, len(self.by_levels))
        return band.scale_rows(extras[by]) if by else band

    def evaluate_without_by(self, extras: Extras) -> tuple[Band, list[Band]]:
        """Return the result of `evaluate` without applying `by`."""
        if self.spec.is_random:
            return self._build_indicators(extras), []
        points = [stack_columns(extras, margin.variables) for margin in self.spec.margins]
        parts = list(map(evaluate_basis, self.bases, points, strict=False))
        product = functools.reduce(Band.multiply_rowwise, parts)
        return product, parts if self.spec.function == "ti" else []

    def _build_indicators(self, extras: Extras) -> Band:
        slopes = math.prod(extras[name] for name in self.bounds)
        codes = np.zeros(len(extras[next(iter(self.groups or self.bounds))]), dtype=np.intp)
        for name, levels in reversed(self.groups.items()):
            codes = codes * len(levels) + extras[name].codes
        if (is_unseen := self.find_unseen_rows(extras)).any():
            codes, slopes = np.where(is_unseen, 0, codes), np.where(is_unseen, 0.0, slopes)
        return Band.from_codes(codes, self.sizes[0], slopes)

    def find_unseen_rows(self, extras: Extras) -> Mask:
        """Return the rows in which a grouping factor has a level that was not fitted."""
        return np.logical_or.reduce([extras[name].codes < 0 for name in self.groups])


def list_point_sets(spec: SmoothSpec, variables: Mapping[str, Variable]) -> list[tuple[str, ...]]:
    """Validate the variable types, and return the variable sets that need distinct points."""
    for name in (*spec.variables, *filter(None, [spec.by])):
        if variables[name].width is not None:
            raise HatmatrixError(f"{spec.text}: {name} must be a single column.")
    numeric = [name for name in spec.variables if variables[name].levels is None]
    if spec.is_random:
        return [(name,) for name in numeric if len(spec.variables) > 1]
    for name in set(spec.variables) - set(numeric):
        raise HatmatrixError(
            f"{spec.text}: {name!r} is not numeric. Use it as a parametric term, "
            f"as by={name}, or as the random effect s({name}, bs='re')."
        )
    return [margin.variables for margin in spec.margins] + [(name,) for name in numeric]


def get_initial_sizes(spec: SmoothSpec) -> tuple[int, ...]:
    def get_default_size(margin: Margin) -> int:
        kind, dimension = KINDS[margin.kind], len(margin.variables)
        size = kind.get_default_size(dimension) if spec.function == "s" else 5**dimension
        if spec.function == "s" and issubclass(kind, ThinPlate):
            # As in mgcv, the default is the null space dimension plus a constant.
            size += kind.get_min_size(dimension, margin.order) - kind.get_min_size(dimension, ())
        return min(max(size, kind.get_min_size(dimension, margin.order) + 1), MAX_SIZE)

    return () if spec.is_random else tuple(m.size or get_default_size(m) for m in spec.margins)


def construct_smooth(
    spec: SmoothSpec,
    sizes: tuple[int, ...],
    points: Mapping[tuple[str, ...], Points],
    variables: Mapping[str, Variable],
) -> Smooth:
    by_levels = (variables[spec.by].levels or ()) if spec.by else ()
    names = list(spec.variables)
    if spec.is_random and len(names) == 1 and get_group_key(names[0]) in variables:
        names = [get_group_key(names[0])]
    groups = {name: levels for name in names if (levels := variables[name].levels)}
    bounds = {name: points[name,].ends for name in names if name not in groups}
    if spec.is_random:
        level_count = math.prod(map(len, groups.values()))
        if spec.margins[0].size not in (None, level_count):
            raise HatmatrixError(
                f"{spec.text}: a random effect has one coefficient for each of its {level_count:,} "
                f"levels, so k cannot be {spec.margins[0].size:,}. Remove k."
            )
        return Smooth(spec, (), (level_count,), bounds, groups, by_levels)
    margin_bases = [
        _construct_basis(spec, margin, size, points[margin.variables])
        for margin, size in zip(spec.margins, sizes, strict=True)
    ]
    bases, sizes = zip(*margin_bases, strict=True)
    return Smooth(spec, bases, sizes, bounds, groups, by_levels)


def _construct_basis(
    spec: SmoothSpec, margin: Margin, size: int, points: Points
) -> tuple[Basis, int]:
    kind, dimension = KINDS[margin.kind], len(margin.variables)
    min_size = kind.get_min_size(dimension, margin.order)
    if points.knots is not None and len(points.knots) > 2:
        size = check_count(
            f"The number of knots in {spec.text}", len(points.knots), min_size, MAX_SIZE
        )
        if margin.size not in (None, size):
            raise HatmatrixError(f"{spec.text} is given {size} knots, so k must be {size}.")
    elif kind.needs_points or margin.size is None:
        size = min(size, len(points))
    if len(points) > 1 and size >= min_size:
        return kind.construct(points, size, margin.order), size
    if dimension == 1 and margin.kind != "cc" and margin.order in ((), (2,)):
        # With two or three distinct values, the basis is the cubic spline that interpolates them.
        min_size, fallback = 2, ShrunkSpline if issubclass(kind, Shrunk) else CubicSpline
        if len(points) > 1:
            return fallback.construct(points, size, ()), size
    raise HatmatrixError(
        f"{spec.text} needs at least {min_size} distinct values of "
        f"{' and '.join(margin.variables)}, and the rows used have {len(points)}."
    )
